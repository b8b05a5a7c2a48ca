//! `fluxcore verify`, and the part of it that a render leaves to a child process.

use std::io::{self, Write};

use super::args::{DeviceArgs, VerifyArgs};
use super::console;
use crate::tensor::Device;
use crate::tensor::cuda::{Cuda, Family, Gpu, Native, Selection};
use crate::verify::{Spacing, cases, examination};
use crate::{DeviceChoice, Error, Result, Switch};

pub fn verify(args: VerifyArgs) -> Result<()> {
    let filter = args.filter.unwrap_or_default();
    let cases: Vec<_> =
        cases().into_iter().filter(|case| case.name.to_lowercase().contains(&filter.to_lowercase())).collect();
    if cases.is_empty() {
        return Err(Error::request(format_args!("no case has {filter:?} in its name. Leave it out to run them all")));
    }
    let gpu = open(args.device)?;
    let native = Native::all(gpu.selection().machine.native.filter(|_| args.native_kernels != Switch::Off));
    let gpu = gpu.with(Selection { native, ..gpu.selection().clone() });

    // The exit code carries the verdict even if nobody reads the table.
    let say = |line: String| drop(writeln!(io::stdout(), "{line}"));
    say(format!("{}\n{:<52} {:>9}", gpu.name(), "case", "error/tol"));
    let spacing = if args.far { Spacing::Far } else { Spacing::Near };
    let (cases, skipped): (Vec<_>, _) =
        cases.into_iter().partition(|case| case.runs_on(gpu.capability(), gpu.selection()));
    for case in skipped {
        say(format!("{:<52} {:>9}  skipped: {} has no such kernel", case.name, "", gpu.capability()));
    }
    let mut failed = 0;
    for case in &cases {
        let mut rounds = (0..args.rounds).map(|seed| case.check_gpu(&gpu, seed, spacing));
        match rounds.try_fold(0.0, |worst, round| round.map(|error| error.max(worst))) {
            Ok(worst) => say(format!("{:<52} {worst:9.3}  ok", case.name)),
            Err(error) => {
                failed += 1;
                say(format!("{:<52} {:>9}  FAILED: {error}", case.name, ""));
            }
        }
    }
    say(format!("{} passed, {failed} failed", cases.len() - failed));
    if failed > 0 {
        return Err(Error::device("this card and these kernels disagree with the CPU. Please report the table above"));
    }
    Ok(())
}

pub fn check_native(families: &[Family], device: DeviceArgs) -> Result<()> {
    let say = |finding| console::print(&serde_json::to_string(&finding).expect("names and a message"));
    examination::examine(&open(device)?, families, say)
}

fn open(device: DeviceArgs) -> Result<Cuda> {
    let options = device.options();
    let gpu = match options.device {
        DeviceChoice::Auto => Gpu::first()?,
        DeviceChoice::Cuda(ordinal) => Gpu::find(ordinal)?,
        DeviceChoice::Cpu => {
            return Err(Error::request("--device cpu: verify compares a GPU with the CPU. Name a GPU"));
        }
    };
    gpu.open(&options.compiler())
}
