//! Keeps a kernel that is wrong on this card from making a wrong picture: each must pass a case before its first use.
//!
//! All tilings of a linear layer give the same bits, so one that is wrong is disabled and another takes its place.

use std::collections::BTreeSet;

use super::{Case, Kind, Spacing, Variant, cases};
use crate::tensor::Device;
use crate::tensor::cuda::{Choice, Cuda, Dispatcher, Tiling};
use crate::tensor::op::Op;
use crate::{Error, ErrorKind, Result};

const PASSED: &str = "checked";
const DISABLED: &str = "struck";

/// The kernels that have passed on one card, and the tilings that have failed.
#[derive(Default)]
pub struct SelfCheck {
    passed: BTreeSet<String>,
    disabled: Vec<Tiling>,
}

struct Failure {
    /// The error, which names the kernels, the case and the cause.
    error: Error,
    workaround: &'static str,
    /// The tiling of the failed variant's GEMM, if it has one.
    tiling: Option<Tiling>,
    is_only_kernel: bool,
}

impl SelfCheck {
    /// Starts from the results that earlier processes stored.
    pub fn load(gpu: &Cuda) -> Self {
        let names: Vec<String> = gpu.records().read(DISABLED);
        let disabled = Vec::from_iter(names.iter().filter_map(|name| Choice::named(name)?.tiling()));
        for tiling in &disabled {
            log::warn!("the {tiling} tile has failed the self-check on this card; --self-check 1 checks it again");
        }
        Self { passed: gpu.records().read(PASSED), disabled }
    }

    /// Starts with no results, and enables the tilings that earlier processes disabled.
    pub fn from_scratch(gpu: &Cuda) -> Self {
        gpu.records().forget(DISABLED);
        Self::default()
    }

    /// Deletes the stored results, so that the next process checks every kernel again.
    pub fn forget(gpu: &Cuda) {
        gpu.records().forget(PASSED);
    }

    /// Returns the same card, with a choice of kernels for `ops` that have all passed. Native kernels have been through
    /// [`arch_check`](super::arch_check) instead.
    pub fn check(&mut self, gpu: &Cuda, ops: &[&Op]) -> Result<Cuda> {
        // A tile is at fault only if all is well without it.
        let (mut disabled, mut failures) = (self.disabled.clone(), Vec::new());
        loop {
            let gpu = gpu.with(Dispatcher { disabled: disabled.clone(), ..gpu.dispatcher().clone() });
            let Some(failure) = self.check_new(&gpu, ops)? else {
                for (Failure { error, .. }, tiling) in failures.iter().zip(&disabled[self.disabled.len()..]) {
                    log::warn!("{error}. The {tiling} tile is disabled, and others give the same picture");
                }
                self.disable(&gpu, disabled);
                return Ok(gpu);
            };
            let suspect = failure.tiling.filter(|tiling| !disabled.contains(tiling));
            failures.push(failure);
            let Failure { error, workaround, is_only_kernel, .. } = &failures[0];
            let advice = match suspect {
                Some(tiling) if !gpu.has_faulted() => {
                    disabled.push(tiling);
                    continue;
                }
                Some(tiling) if *is_only_kernel && failures.len() == 1 => {
                    self.disable(&gpu, [&disabled[..], &[tiling]].concat());
                    "That tile is disabled, so start fluxcore again".to_owned()
                }
                _ => format!("Render with {workaround}"),
            };
            let advice = format!("No image was made. {advice}, and please report what `fluxcore verify` prints");
            return Err(error.clone().and(advice));
        }
    }

    fn disable(&mut self, gpu: &Cuda, disabled: Vec<Tiling>) {
        if disabled != self.disabled {
            gpu.records().write_or_warn(DISABLED, BTreeSet::from_iter(disabled.iter().map(Tiling::to_string)));
            self.disabled = disabled;
        }
    }

    /// Checks those kernels of `ops` that have not yet passed, on the ragged cases that use them.
    fn check_new(&mut self, gpu: &Cuda, ops: &[&Op]) -> Result<Option<Failure>> {
        let launches = Vec::from_iter(ops.iter().flat_map(|op| gpu.dispatcher().unbound(op)));
        let needed = BTreeSet::from_iter(launches.iter().map(|launch| launch.kernel.clone()));
        let portable = launches.into_iter().filter(|launch| launch.group.is_none()).map(|launch| launch.kernel);
        let new = &BTreeSet::from_iter(portable) - &self.passed;
        if new.is_empty() {
            return Ok(None);
        }
        log::info!("checking {} kernels against the CPU, before their first use on this card", new.len());
        let cases = Vec::from_iter(cases().into_iter().filter(|case| case.kind == Kind::Ragged));
        let all = cases
            .iter()
            .flat_map(|case| case.variants(gpu.dispatcher(), 0, Spacing::Near).into_iter().map(move |one| (case, one)));
        let useful = all.filter(|(_, one)| !one.kernels().is_disjoint(&new) && one.runs_on(gpu.capability()));
        // A fault in a kernel that the render does not use must not stop it. So a variant that has such a kernel too
        // runs only for the sake of one that no other variant reaches.
        let (pure, mut mixed): (Vec<_>, Vec<_>) = useful.partition(|(_, variant)| variant.kernels().is_subset(&needed));
        mixed.sort_by_key(|(_, one)| tiling_of(one).is_some_and(|own| gpu.dispatcher().disabled.contains(&own)));
        let mut unseen = new.clone();
        for (index, (case, variant)) in pure.iter().chain(&mixed).enumerate() {
            if index < pure.len() || !variant.kernels().is_disjoint(&unseen) {
                let expected = variant.fixture.expected()?;
                match variant.run(gpu).and_then(|outcome| outcome.compare(&expected)) {
                    Ok(_) => unseen = &unseen - &variant.kernels(),
                    Err(cause) if cause.kind() == ErrorKind::OutOfMemory => return Err(cause),
                    Err(cause) => return Ok(Some(Failure::new(gpu, case, variant, cause))),
                }
            }
        }
        assert!(unseen.is_empty(), "no case runs {unseen:?}");

        self.passed.extend(new);
        gpu.records().write_or_warn(PASSED, &self.passed | &gpu.records().read(PASSED));
        Ok(None)
    }
}

fn tiling_of(variant: &Variant) -> Option<Tiling> {
    variant.launches().find_map(|launch| launch.tiling)
}

impl Failure {
    fn new(gpu: &Cuda, case: &Case, variant: &Variant, cause: Error) -> Self {
        let (card, case, kernels) = (gpu.name(), &case.name, variant.to_string());
        let ways = [
            ("qmatmul", "--flux2-qmatmul 0"),
            ("attention_int8", "--attn flash, and without --fast"),
            ("quantise_heads", "--attn flash, and without --fast"),
            ("attention", "--attn math"),
            ("conv_tiled", "--conv im2col"),
            ("fp4_", "--precision int8"),
            ("linear_int4", "--precision int8"),
            ("int4_projecting", "--precision int8"),
        ];
        Self {
            error: Error::device(format!("{card} fails the self-check of {kernels}, in the case `{case}`: {cause}")),
            workaround: ways.iter().find(|(kernel, _)| kernels.contains(kernel)).map_or("--device cpu", |way| way.1),
            tiling: tiling_of(variant),
            is_only_kernel: variant.kernels().len() == 1,
        }
    }
}
