//! Chooses and opens the devices that a render runs on.

use std::str::FromStr;
use std::sync::{Arc, Mutex};

use super::plan::RenderPlan;
use super::{KernelOptions, Options, lock};
use crate::tensor::Device;
use crate::tensor::cpu::Cpu;
use crate::tensor::cuda::{Gpu, Selection};
use crate::verify::SelfCheck;
use crate::verify::admission::Admission;
use crate::{Error, Result, Switch};

/// Where to render. It parses from `auto`, `cpu`, `cuda` and `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first supported GPU, or else the CPU with a warning.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        match (text.as_str(), text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => Err(Error::request("expected auto, cpu, cuda or cuda:N")),
        }
    }
}

pub(super) struct Devices {
    pub text: Arc<dyn Device>,
    pub image: Arc<dyn Device>,
    /// Unless there is no GPU, or the check is off.
    check: Option<Mutex<SelfCheck>>,
}

impl Devices {
    pub fn open(options: &Options) -> Result<Self> {
        let gpu = match options.device {
            DeviceChoice::Cpu => None,
            DeviceChoice::Cuda(ordinal) => Some(Gpu::find(ordinal).map_err(|e| e.and("Or render with --device cpu"))?),
            DeviceChoice::Auto => {
                Gpu::first().inspect_err(|why| log::warn!("working on the CPU, which is far slower: {why}")).ok()
            }
        };
        // A supported card that cannot be opened is an error even under `Auto`: its owner wants it mended, not avoided.
        let cpu: Arc<dyn Device> = Arc::new(Cpu::detect());
        let image = match gpu {
            Some(gpu) => {
                let KernelOptions { native, self_check, ref checker, .. } = options.kernels;
                let (checker, compiler) = (checker.as_deref(), &options.compiler());
                let gpu = Admission { native, self_check, checker, compiler }.open(&gpu)?;
                Arc::new(gpu.with(Selection { paths: options.kernels.paths(), ..gpu.selection().clone() }))
            }
            None => cpu.clone(),
        };
        let check = image.as_gpu().and_then(|gpu| match options.kernels.self_check {
            Switch::Auto => Some(SelfCheck::recalled(gpu)),
            Switch::On => Some(SelfCheck::from_scratch()),
            Switch::Off => None,
        });
        let text = if options.text_encoders_on_cpu { cpu } else { image.clone() };
        Ok(Self { text, image, check: check.map(Mutex::new) })
    }

    /// Fails if a kernel that the plan needs is wrong on this card.
    pub fn check(&self, plan: &RenderPlan) -> Result<()> {
        let Some((check, gpu)) = self.check.as_ref().zip(self.image.as_gpu()) else { return Ok(()) };
        lock(check).cover(gpu, plan.gpu_ops())
    }
}
