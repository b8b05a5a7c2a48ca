//! Checks one device against another, an operation at a time. One table of cases serves the tests, `fluxcore verify`
//! and the self-check.

pub mod admission;
mod cases;
pub mod examination;
mod fixture;
mod self_check;
pub mod timing;
pub mod tune;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

pub use cases::cases;
pub use fixture::{Fixture, Spacing};
pub use self_check::SelfCheck;

use crate::tensor::cpu::Cpu;
use crate::tensor::cuda::{
    AttentionPath, ConvPath, Cuda, Family, Launch, Machine, Native, Paths, Selection, Target, Tiling,
};
use crate::tensor::op::{Op, Precision};
use crate::tensor::{Backend, DType, Device};
use crate::{Error, Result};

/// What a case exercises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Small shapes that differ with the seed and fit no tile.
    Ragged,
    /// A few rows of a shape from a real model.
    Real,
    /// Values as extreme as trained models have.
    Hostile,
}

pub struct Case {
    pub name: String,
    pub kind: Kind,
    /// Makes the inputs from the fixture's seed, and the operation.
    build: Box<dyn Fn(&mut Fixture) -> Op + Send + Sync>,
}

impl Case {
    pub fn fixture(&self, backend: Backend, seed: u64, spacing: Spacing) -> Fixture {
        Fixture::new(backend, seed, spacing, &self.build)
    }

    pub fn run(&self, device: &dyn Device, seed: u64, spacing: Spacing) -> Result<Outcome> {
        self.fixture(device.backend(), seed, spacing).run(device)
    }

    /// Every way in which a card can run it, with the native kernels that its selection allows. Some may need a module
    /// that it lacks.
    pub fn variants(&self, card: &Selection, seed: u64, spacing: Spacing) -> Vec<Variant> {
        let variant = |selection: Selection| Variant {
            fixture: self.fixture(Backend::Cuda(selection.clone()), seed, spacing),
            selection,
        };
        let expanding = Paths { qmatmul: Some(false), ..Paths::default() };
        let portable = |paths, tiling| Selection { paths, tiling, ..Selection::new(Machine::L40S) };
        let first = variant(portable(expanding, Some(Tiling::SQUARE)));
        let others = match &first.fixture.op().parts()[0] {
            Op::Linear(layer) => {
                let tiled = Tiling::candidates(layer)[1..].iter().map(|&tiling| (expanding, Some(tiling)));
                let decoding = Tiling::decoding(layer).map(|_| (Paths { qmatmul: Some(true), ..expanding }, None));
                tiled.chain(decoding).collect()
            }
            Op::Attention(_) => vec![(Paths { attention: AttentionPath::Math, ..expanding }, None)],
            Op::Conv(_) => vec![(Paths { conv: ConvPath::Im2col, ..expanding }, None)],
            _ => vec![],
        };
        // Cases are small, so every other seed keeps to two SMs. Their blocks then take many tiles each.
        let multiprocessors = if seed.is_multiple_of(2) { 2 } else { card.machine.multiprocessors };
        let machine = Machine { multiprocessors, ..card.machine };
        let has_products = first.fixture.lowered().iter().any(|op| op.flop() > 0);
        let tilings = Tiling::NATIVE.into_iter().filter(|_| card.native != Native::default() && has_products);
        let native =
            tilings.map(|tiling| Selection { machine, native: card.native, ..portable(expanding, Some(tiling)) });

        let mut variants = vec![first];
        let others = others.into_iter().map(|(paths, tiling)| variant(portable(paths, tiling)));
        for other in others.chain(native.map(variant).filter(|variant| variant.family().is_some())) {
            if variants.iter().all(|known| known.kernels() != other.kernels()) {
                variants.push(other);
            }
        }
        variants
    }

    /// Whether such a card has a way to run it.
    pub fn runs_on(&self, target: Target, card: &Selection) -> bool {
        self.variants(card, 0, Spacing::Near).iter().any(|variant| variant.runs_on(target))
    }

    /// Compares each variant with the CPU, and returns the largest error as a share of the tolerance.
    pub fn check_gpu(&self, gpu: &Cuda, seed: u64, spacing: Spacing) -> Result<f32> {
        let variants = self.variants(gpu.selection(), seed, spacing);
        self.check(gpu, seed, Vec::from_iter(variants.into_iter().filter(|variant| variant.runs_on(gpu.capability()))))
    }

    /// The variants of a linear layer that use one instruction must also agree to the bit.
    fn check(&self, gpu: &Cuda, seed: u64, variants: Vec<Variant>) -> Result<f32> {
        let (expected, mut firsts, mut worst) = (self.expected(seed)?, BTreeMap::new(), 0.0);
        for variant in &variants {
            let blame = |cause: Error| Error::new(cause.kind(), format_args!("{variant}: {cause}"));
            let outcome = variant.run(gpu).map_err(blame)?;
            worst = outcome.compare(&expected).map_err(blame)?.max(worst);
            let (first, bits) = firsts.entry(variant.family()).or_insert_with(|| (variant, outcome.values.clone()));
            if variant.fixture.op().as_linear().is_some() && outcome.values != *bits {
                return Err(blame(Error::device(format_args!("its bits are not those of {first}"))));
            }
        }
        Ok(worst)
    }

    fn expected(&self, seed: u64) -> Result<Vec<f32>> {
        Ok(self.run(&Cpu::detect(), seed, Spacing::Near)?.values)
    }
}

/// A case, with one choice of kernels.
pub struct Variant {
    selection: Selection,
    fixture: Fixture,
}

impl Variant {
    pub fn launches(&self) -> impl Iterator<Item = Launch> {
        self.fixture.lowered().iter().flat_map(|op| self.selection.unbound(op))
    }

    pub fn kernels(&self) -> BTreeSet<String> {
        self.launches().map(|launch| launch.kernel).collect()
    }

    /// That of its native kernel, if it has one.
    fn family(&self) -> Option<Family> {
        self.launches().find_map(|launch| launch.family)
    }

    pub fn runs_on(&self, card: Target) -> bool {
        self.launches().all(|launch| card.arch(launch.module).is_some())
    }

    fn run(&self, gpu: &Cuda) -> Result<Outcome> {
        self.fixture.run(&gpu.with(self.selection.clone()))
    }
}

impl Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.kernels()).join(" + "))
    }
}

/// An operation's output.
pub struct Outcome {
    pub values: Vec<f32>,
    cols: usize,
    tolerance: Tolerance,
}

/// How far two right answers may lie apart.
#[derive(Clone, Copy)]
struct Tolerance {
    /// A share of the value. Sums in another order may round to the neighbouring value.
    relative: f32,
    /// A share of the row's root mean square, since a value near zero can be the difference of large terms.
    of_row: f32,
    absolute: f32,
}

impl Tolerance {
    fn of(op: &Op) -> Self {
        const BF16_STEP: f32 = 1.0 / 128.0;
        let (relative, of_row, absolute) = match (op, op.output().dtype) {
            (Op::Convert(_) | Op::Expand(_), _) => (0.0, 0.0, 0.0),
            (_, DType::U8) => (0.0, 0.0, 1.0),
            // Tensor cores truncate as they accumulate, so a long sum drifts by more than rounding would.
            (Op::Linear(_), DType::F32) => (1e-4, 1e-4, 0.0),
            // The FP8 tensor cores of sm_89 are reported to keep 13 bits of a sum's fraction. Each product may then
            // lose 2^-13 of the sum so far, either way, so the error grows as the root of the depth. This is four times that.
            (Op::Linear(op), _) if op.precision == Precision::Fp8 => {
                (BF16_STEP, (op.x.cols as f32).sqrt() / 2048.0, 0.0)
            }
            (_, DType::F32) => (1e-6, 1e-6, 0.0),
            // Each device rounds the softmax to BF16 against its own running maximum.
            (Op::Attention(_), _) => (BF16_STEP, 1.5 * BF16_STEP, 0.0),
            _ => (BF16_STEP, 2e-4, 0.0),
        };
        Self { relative, of_row, absolute }
    }
}

impl Outcome {
    /// The largest error as a share of the tolerance, or a description of the first that exceeds it.
    pub fn compare(&self, expected: &[f32]) -> Result<f32> {
        assert_eq!(self.values.len(), expected.len());
        let (Tolerance { relative, of_row, absolute }, mut worst) = (self.tolerance, 0.0f32);
        for (row, (got, expected)) in self.values.chunks(self.cols).zip(expected.chunks(self.cols)).enumerate() {
            let rms = (expected.iter().map(|x| x * x).sum::<f32>() / self.cols as f32).sqrt();
            for (col, (&got, &expected)) in got.iter().zip(expected).enumerate() {
                let allowed = relative * expected.abs() + of_row * rms + absolute;
                let share = (got - expected).abs() / allowed.max(f32::MIN_POSITIVE);
                if share.is_nan() || share > 1.0 {
                    return Err(Error::device(format_args!("row {row}, column {col} is {got}, not {expected}")));
                }
                worst = worst.max(share);
            }
        }
        Ok(worst)
    }
}
