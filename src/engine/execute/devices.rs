//! Chooses and opens the devices that a render runs on.

use std::sync::{Arc, Mutex};

use crate::base::lock;
use crate::engine::plan::RenderPlan;
use crate::tensor::Device;
use crate::tensor::cpu::Cpu;
use crate::tensor::cuda::{Dispatcher, Gpu};
use crate::verify::arch_check::{self, ArchCheck};
use crate::verify::{Checker, SelfCheck};
use crate::{DeviceChoice, Error, KernelOptions, Options, Precision, Result, Switch};

/// Where each network runs.
#[derive(Clone)]
pub(super) struct DeviceMap {
    pub text: Arc<dyn Device>,
    pub image: Arc<dyn Device>,
}

pub(super) struct Devices {
    pub map: DeviceMap,
    /// The self-check of the kernels, unless there is no GPU or the check is off.
    check: Option<Mutex<SelfCheck>>,
}

impl Devices {
    pub fn open(options: &Options) -> Result<Self> {
        let gpu = match options.device {
            DeviceChoice::Cpu => None,
            DeviceChoice::Cuda(ordinal) => Some(Gpu::find(ordinal).map_err(|e| e.and("Or render with --device cpu"))?),
            // A card that cannot be used is an error even here: its owner wants it fixed, not avoided.
            DeviceChoice::Auto => match Gpu::first() {
                Ok(gpu) => Some(gpu),
                Err(why) if Gpu::is_absent() => {
                    log::warn!("working on the CPU, which is far slower: {why}");
                    None
                }
                Err(error) => return Err(error.and("Or render with --device cpu")),
            },
        };
        let cpu: Arc<dyn Device> = Arc::new(Cpu::detect());
        let image = match gpu {
            Some(gpu) => {
                let KernelOptions { native, self_check, effort, ref checker, .. } = options.kernels;
                let checker = Checker { program: checker.as_deref(), compiler: &options.compiler(), effort };
                let gpu = ArchCheck { native, self_check, checker }.open(&gpu)?;
                gpu.compiler_warning().into_iter().for_each(|warning| log::warn!("{warning}"));
                Arc::new(gpu.with(Dispatcher { paths: options.kernels.paths(), ..gpu.dispatcher().clone() }))
            }
            None => cpu.clone(),
        };
        let check = image.as_gpu().and_then(|gpu| match options.kernels.self_check {
            Switch::Auto => Some(SelfCheck::load(gpu)),
            Switch::On => Some(SelfCheck::from_scratch(gpu)),
            Switch::Off => None,
        });
        let text = if options.text_encoders_on_cpu { cpu } else { image.clone() };
        Ok(Self { map: DeviceMap { text, image }, check: check.map(Mutex::new) })
    }

    /// Fails if a kernel that the plan needs is wrong on this card, and no other gives the same bits.
    pub fn check(&self, plan: &RenderPlan) -> Result<DeviceMap> {
        let DeviceMap { text, image } = &self.map;
        let Some((check, gpu)) = self.check.as_ref().zip(image.as_gpu()) else { return Ok(self.map.clone()) };
        let image: Arc<dyn Device> = Arc::new(lock(check).check(gpu, &Vec::from_iter(plan.gpu_ops()))?);
        Ok(DeviceMap { text: if text.as_gpu().is_some() { image.clone() } else { text.clone() }, image })
    }

    /// If a kernel faulted in a render, its having passed a check counts no longer, and the error gives a way round it.
    pub fn explain(&self, error: Error, plan: &RenderPlan) -> Error {
        let Some(gpu) = self.map.image.as_gpu().filter(|gpu| gpu.has_faulted()) else { return error };
        SelfCheck::forget(gpu);
        arch_check::forget(gpu);
        let error = error.and("The kernels will be checked again before their next use");
        let (dispatcher, report) = (gpu.dispatcher(), "report what `fluxcore verify` prints");
        let is_native = plan.gpu_ops().flat_map(|op| dispatcher.unbound(op)).any(|launch| launch.group.is_some());
        let precision =
            if matches!(plan.sampling.precision, Precision::Fp8 | Precision::Fp4) { " --precision int8" } else { "" };
        match dispatcher.spec.native().filter(|_| is_native).map(|instruction| instruction.name()) {
            Some(name) => error.and(format_args!(
                "To leave out the {name} kernels, render with --native-kernels 0{precision}, and please {report}"
            )),
            None => error.and(format_args!("Please {report}")),
        }
    }
}
