//! Checks one device against another, an operation at a time. One table of cases serves the tests, `fluxcore verify`
//! and the self-check.

pub mod arch_check;
pub mod arch_check_child;
mod block_scaled;
mod cases;
mod checker;
mod fixture;
mod outcome;
mod self_check;
pub mod suite;
pub mod timing;
pub mod tune;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use self::fixture::Lowered;

use crate::tensor::cuda::{Cuda, Dispatcher, GpuSpec, KernelGroup, Launch, Native, Paths, Target, Tiling};
use crate::tensor::op::Op;
use crate::tensor::{Backend, Device};
use crate::{AttentionPath, ConvPath, Error, Result};
pub use cases::{cases, full_card_cases};
pub use checker::Checker;
pub use fixture::{Fixture, Spacing};
pub use outcome::Outcome;
pub use self_check::SelfCheck;

/// How close 8-bit attention must come to exact attention in its [`Kind::Real`] cases.
const LEAST_COSINE: f64 = 0.999;

/// What a case exercises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Small shapes that differ with the seed and fit no tile.
    Ragged,
    /// A few rows of a shape from a real model.
    Real,
    /// Values as extreme as trained models have.
    Extreme,
    /// A whole layer, on every SM. The group that it is `required_for` must pass it before its first use.
    FullCard { required_for: Option<KernelGroup> },
}

pub struct Case {
    pub name: String,
    pub kind: Kind,
    /// Makes the inputs from the fixture's seed, and the operation.
    build: Box<dyn Fn(&mut Fixture) -> Op + Send + Sync>,
}

impl Case {
    pub fn fixture(&self, seed: u64, spacing: Spacing) -> Fixture {
        Fixture::new(seed, spacing, &self.build)
    }

    pub fn run(&self, device: &dyn Device, seed: u64, spacing: Spacing) -> Result<Outcome> {
        let fixture = self.fixture(seed, spacing);
        fixture.run(device, &fixture.lower(device.backend()))
    }

    fn fills_the_card(&self) -> bool {
        matches!(self.kind, Kind::FullCard { .. })
    }

    /// Returns every way in which a card can run the case, with the native kernels that its dispatcher allows. Some
    /// may need a module that the card lacks.
    pub fn variants(&self, card: &Dispatcher, seed: u64, spacing: Spacing) -> Vec<Variant> {
        let fixture = Arc::new(self.fixture(seed, spacing));
        let variant = |dispatcher| Variant::new(&fixture, dispatcher);
        let unfused = Paths { qmatmul: Some(false), ..Paths::default() };
        let portable =
            |paths, tiling| Dispatcher { paths, tiling, native: Native::default(), ..Dispatcher::new(card.spec) };
        let first = variant(portable(unfused, Some(Tiling::SQUARE)));
        let others = match &fixture.op().parts()[0] {
            Op::Linear(layer) => {
                let tiled = Tiling::candidates(layer)[1..].iter().map(|&tiling| (unfused, Some(tiling)));
                let decoding = Tiling::decoding(layer).map(|_| (Paths { qmatmul: Some(true), ..unfused }, None));
                tiled.chain(decoding).collect()
            }
            // The plain paths are made of GEMMs and windows that the small cases cover.
            _ if self.fills_the_card() => vec![],
            Op::Attention(_) => vec![(Paths { attention: AttentionPath::Math, ..unfused }, None)],
            Op::Conv(_) => vec![(Paths { conv: ConvPath::Im2col, ..unfused }, None)],
            _ => vec![],
        };
        // Most cases are small, so every other seed keeps to two SMs. Their blocks then take many tiles each.
        let spec = if seed.is_multiple_of(2) && !self.fills_the_card() { two_sms(card.spec) } else { card.spec };
        let has_gemms = first.lowered.ops().iter().any(|op| op.flop() > 0);
        let tilings = Tiling::NATIVE.into_iter().filter(|_| card.native != Native::default() && has_gemms);
        let native = tilings.map(|tiling| Dispatcher { spec, native: card.native, ..portable(unfused, Some(tiling)) });

        let mut variants = vec![first];
        let others = others.into_iter().map(|(paths, tiling)| variant(portable(paths, tiling)));
        for other in others.chain(native.map(variant).filter(|variant| variant.group().is_some())) {
            if variants.iter().all(|known| known.kernels() != other.kernels()) {
                variants.push(other);
            }
        }
        variants
    }

    /// Whether such a card has a way to run the case.
    pub fn runs_on(&self, card: &Dispatcher) -> bool {
        self.variants(card, 0, Spacing::Near).iter().any(|variant| variant.runs_on(card.spec.capability))
    }

    /// Compares each variant that the card has and that `is_wanted` with the CPU. It returns the largest error as a share
    /// of the tolerance, or `None` if there is no such variant.
    ///
    /// Each round has other shapes. A full card has only one, which must give the same bits in each.
    pub fn check(
        &self,
        gpu: &Cuda,
        rounds: u64,
        spacing: Spacing,
        is_wanted: impl Fn(&Variant) -> bool,
    ) -> Result<Option<f32>> {
        let (seeds, repeats) = if self.fills_the_card() { (1, rounds - 1) } else { (rounds, 0) };
        let mut worst = None;
        for seed in 0..seeds {
            let mut variants = self.variants(gpu.dispatcher(), seed, spacing);
            variants.retain(|variant| variant.runs_on(gpu.capability()) && is_wanted(variant));
            let Some(first) = variants.first() else { break };
            let near = if spacing == Spacing::Near { &*first.fixture } else { &self.fixture(seed, Spacing::Near) };
            let expected = near.expected()?;
            let exact = if self.kind == Kind::Real { near.exact_attention()? } else { None };
            // The variants of a linear layer that use one instruction must also agree to the bit.
            let mut firsts = BTreeMap::new();
            for variant in &variants {
                let context = |cause: Error| Error::new(cause.kind(), format_args!("{variant}: {cause}"));
                let outcome = variant.run(gpu).map_err(context)?;
                worst = Some(outcome.compare(&expected).map_err(context)?.max(worst.unwrap_or(0.0)));
                if let Some(cosine) = exact.as_ref().map(|exact| outcome.cosine(exact)).filter(|&c| c < LEAST_COSINE) {
                    return Err(context(Error::device(format_args!("its cosine to exact attention is {cosine:.5}"))));
                }
                if self.fills_the_card() {
                    variant.repeat(gpu, repeats, &outcome).map_err(context)?;
                }
                match firsts.get(&variant.group()) {
                    None => _ = firsts.insert(variant.group(), (variant, outcome.values)),
                    Some((first, bits)) if variant.fixture.op().as_linear().is_some() && outcome.values != *bits => {
                        return Err(context(Error::device(format_args!("its bits are not those of {first}"))));
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(worst)
    }
}

fn two_sms(spec: GpuSpec) -> GpuSpec {
    GpuSpec { multiprocessors: 2, ..spec }
}

/// A case, with one choice of kernels.
pub struct Variant {
    dispatcher: Dispatcher,
    fixture: Arc<Fixture>,
    lowered: Lowered,
}

impl Variant {
    fn new(fixture: &Arc<Fixture>, dispatcher: Dispatcher) -> Self {
        Self { lowered: fixture.lower(Backend::Cuda(dispatcher.clone())), fixture: fixture.clone(), dispatcher }
    }

    pub fn launches(&self) -> impl Iterator<Item = Launch> {
        self.lowered.ops().iter().flat_map(|op| self.dispatcher.unbound(op))
    }

    pub fn kernels(&self) -> BTreeSet<String> {
        self.launches().map(|launch| launch.kernel).collect()
    }

    /// Returns the group of the variant's native kernel, if it has one.
    fn group(&self) -> Option<KernelGroup> {
        self.launches().find_map(|launch| launch.group)
    }

    pub fn runs_on(&self, card: Target) -> bool {
        self.launches().all(|launch| card.arch(launch.module).is_some())
    }

    fn run(&self, gpu: &Cuda) -> Result<Outcome> {
        self.fixture.run(&gpu.with(self.dispatcher.clone()), &self.lowered)
    }

    /// Some races need a busy card. So further runs must give the same bits, as must a native kernel on only two SMs.
    fn repeat(&self, gpu: &Cuda, times: u64, first: &Outcome) -> Result<()> {
        for _ in 0..times {
            if self.run(gpu)?.values != first.values {
                return Err(Error::device("a second run gave other bits"));
            }
        }
        let small = Dispatcher { spec: two_sms(self.dispatcher.spec), ..self.dispatcher.clone() };
        let can_shrink = self.group().is_some() && small != self.dispatcher;
        if can_shrink && Self::new(&self.fixture, small).run(gpu)?.values != first.values {
            return Err(Error::device("the bits are not those that two SMs give"));
        }
        Ok(())
    }
}

impl Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.kernels()).join(" + "))
    }
}
