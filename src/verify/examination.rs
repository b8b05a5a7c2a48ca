//! The child's side of the check of native kernels: it runs their cases, and says how each family did.

use serde::{Deserialize, Serialize};

use super::{Case, Kind, Spacing, cases};
use crate::tensor::Backend;
use crate::tensor::cuda::{Cuda, Family, Machine, Native, Selection};
use crate::{Error, ErrorKind, Result};

/// Each has other shapes, and every other one spreads over the whole card.
const ROUNDS: u64 = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed(String),
}

/// A line of the child's output, as JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Finding {
    /// Comes first: the card is open, with this build of the kernels.
    Build(String),
    Verdict(Family, Verdict),
}

/// Takes the families in order, and stops at one that fails, since a trap leaves the context unusable. An error is no
/// verdict.
pub fn examine(gpu: &Cuda, families: &[Family], mut say: impl FnMut(Finding) -> Result<()>) -> Result<()> {
    say(Finding::Build(gpu.records().build().into()))?;
    for &family in families {
        match check(gpu, family) {
            Ok(()) => say(Finding::Verdict(family, Verdict::Passed))?,
            Err(error) if error.kind() != ErrorKind::Device => return Err(error),
            Err(error) => return say(Finding::Verdict(family, Verdict::Failed(error.to_string()))),
        }
    }
    Ok(())
}

fn check(gpu: &Cuda, family: Family) -> Result<()> {
    let machine = gpu.selection().machine;
    if machine.native.is_none() {
        return Err(Error::request(format_args!("{} has no native kernels", gpu.capability())));
    }
    let card = Selection { native: Native::all(machine.native).filter(|own| own == family), ..Selection::new(machine) };
    // More runs give a race more chances on a card. The simulator reports one whether or not it strikes.
    let rounds = if gpu.is_simulated() { 1 } else { ROUNDS };
    for case in cases().into_iter().filter(|case| case.kind == Kind::Ragged || !gpu.is_simulated()) {
        for seed in 0..rounds {
            let mut variants = case.variants(&card, seed, Spacing::Near);
            variants.retain(|variant| variant.family().is_some());
            if variants.is_empty() {
                break;
            }
            case.check(gpu, seed, variants).map_err(|cause| blame(&case, cause))?;
        }
    }
    endure(gpu, &card, family, rounds)
}

/// Some races need a busy card. So a large layer must give the same bits on all the SMs, again and again, as on two.
fn endure(gpu: &Cuda, card: &Selection, family: Family, rounds: u64) -> Result<()> {
    let case = cases::crowded(family, if gpu.is_simulated() { 1 } else { 8 });
    let fixture = case.fixture(Backend::Cuda(card.clone()), 0, Spacing::Near);
    let run = |selection: Selection| fixture.run(&gpu.with(selection)).map_err(|cause| blame(&case, cause));
    let calm = run(Selection { machine: Machine { multiprocessors: 2, ..card.machine }, ..card.clone() })?;
    for _ in 0..rounds {
        if run(card.clone())?.values != calm.values {
            return Err(blame(&case, Error::device("the bits are not those that two SMs give")));
        }
    }
    Ok(())
}

fn blame(case: &Case, cause: Error) -> Error {
    Error::new(cause.kind(), format_args!("in the case `{}`, {cause}", case.name))
}
