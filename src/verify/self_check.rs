//! Keeps a kernel that is wrong on this card from making a wrong picture: each must pass a case before its first use.

use std::collections::BTreeSet;

use super::{Kind, Spacing, cases};
use crate::tensor::Device;
use crate::tensor::cuda::Cuda;
use crate::tensor::op::Op;
use crate::{Error, ErrorKind, Result};

const RECORD: &str = "checked";

/// The kernels that have passed on one card.
pub struct SelfCheck(BTreeSet<String>);

impl SelfCheck {
    pub fn from_scratch() -> Self {
        Self(BTreeSet::new())
    }

    /// With what earlier processes found.
    pub fn recalled(gpu: &Cuda) -> Self {
        Self(gpu.records().read(RECORD))
    }

    /// Checks those kernels of `ops` that have not yet passed, on the ragged cases that use them. Native kernels
    /// have been through [`admission`](super::admission) instead.
    pub fn cover<'a>(&mut self, gpu: &Cuda, ops: impl IntoIterator<Item = &'a Op>) -> Result<()> {
        let launches = Vec::from_iter(ops.into_iter().flat_map(|op| gpu.selection().unbound(op)));
        let needed = BTreeSet::from_iter(launches.iter().map(|launch| launch.kernel.clone()));
        let portable = launches.into_iter().filter(|launch| launch.family.is_none()).map(|launch| launch.kernel);
        let new = &BTreeSet::from_iter(portable) - &self.0;
        if new.is_empty() {
            return Ok(());
        }
        log::info!("checking {} kernels against the CPU, before their first use on this card", new.len());
        let cases = Vec::from_iter(cases().into_iter().filter(|case| case.kind == Kind::Ragged));
        let all = cases
            .iter()
            .flat_map(|case| case.variants(gpu.selection(), 0, Spacing::Near).into_iter().map(move |one| (case, one)));
        let useful = all.filter(|(_, one)| !one.kernels().is_disjoint(&new) && one.runs_on(gpu.capability()));
        // A fault in a kernel that the render does not use must not stop it. So a variant that has such a kernel too
        // runs only for the sake of one that no other variant reaches.
        let (pure, mixed): (Vec<_>, Vec<_>) = useful.partition(|(_, variant)| variant.kernels().is_subset(&needed));
        let mut unseen = new.clone();
        for (index, (case, variant)) in pure.iter().chain(&mixed).enumerate() {
            if index < pure.len() || !variant.kernels().is_disjoint(&unseen) {
                let expected = case.expected(0)?;
                let verdict = variant.run(gpu).and_then(|outcome| outcome.compare(&expected));
                verdict.map_err(|cause| failure(gpu, &format!("{variant}, in the case `{}`", case.name), cause))?;
                unseen = &unseen - &variant.kernels();
            }
        }
        assert!(unseen.is_empty(), "no case runs {unseen:?}");

        self.0.extend(new);
        if let Err(error) = gpu.records().write(RECORD, &self.0 | &Self::recalled(gpu).0) {
            log::warn!("the check will run again next time: {error}");
        }
        Ok(())
    }
}

fn failure(gpu: &Cuda, what: &str, cause: Error) -> Error {
    if cause.kind() == ErrorKind::OutOfMemory {
        return cause;
    }
    let ways_out = [("qmatmul", "--flux2-qmatmul 0"), ("attention", "--attn math"), ("conv_tiled", "--conv im2col")];
    let way_out = ways_out.iter().find(|(kernel, _)| what.starts_with(kernel)).map_or("--device cpu", |way| way.1);
    Error::device(format_args!("{} fails the self-check of {what}: {cause}", gpu.name()))
        .and(format_args!("No image was made. Render with {way_out}, and please report what `fluxcore verify` prints"))
}
