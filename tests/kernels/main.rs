//! Tests of single operations, of full-size plans, and of the crate's layers.
//!
//! The chain of trust: each case's definition in FP64 checks the CPU, and the CPU checks the kernels.

mod arguments;
mod cpu;
mod definitions;
mod fusion;
mod gpu;
mod imports;
mod int8_attention;
mod layers;
mod low_bit;
mod plans;

use std::collections::BTreeSet;

use fluxcore::tensor::cuda::{Dispatcher, GpuSpec, Target};
use fluxcore::verify::{Case, Spacing};

/// Returns a card of that target, with all its native kernels.
fn card_of(target: Target) -> Dispatcher {
    Dispatcher::new(GpuSpec { capability: target, ..GpuSpec::named("l40s") })
}

/// Returns the kernels that these cases run on such a card.
fn kernels_of(cases: impl IntoIterator<Item = Case>, target: Target) -> BTreeSet<String> {
    let variants = cases.into_iter().flat_map(|case| case.variants(&card_of(target), 0, Spacing::Near));
    variants.filter(|variant| variant.runs_on(target)).flat_map(|variant| variant.kernels()).collect()
}
