//! The GEMM's tile shapes, and the choice between them. All tilings of one MMA instruction give the same bits.

use std::fmt;

use super::driver::LaunchShape;
use super::{GpuSpec, Instruction, native};
use crate::tensor::DType;
use crate::tensor::op::{Epilogue, Linear};

/// Mirrors the aliases in `kernels/include/pipeline/mainloop.cuh`, and the tiles of `native_gemm.cuh` beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub(super) rows: usize,
    pub(super) cols: usize,
    shared_bytes: usize,
    threads: u32,
    /// The number of blocks, one above the other, that share their weights. Only native kernels have more than one.
    cluster: usize,
}

impl Tiling {
    /// Two blocks of this tiling fit on an SM.
    pub const SQUARE: Self = Self::ring([128, 128, 32], 3, 256);
    /// One block of this tiling fits on an SM.
    pub const TALL: Self = Self::ring([256, 128, 64], 2, 256);
    /// This tiling suits layers whose last wave of square tiles would be nearly empty.
    pub const SHORT: Self = Self::ring([96, 128, 32], 3, 256);
    /// This tiling suits layers that have too few tiles to fill a card.
    pub const HALF: Self = Self::ring([64, 128, 64], 2, 128);

    pub const LINEAR: [Self; 4] = [Self::SQUARE, Self::TALL, Self::HALF, Self::SHORT];
    pub const NATIVE: [Self; 2] = [Self::native(128), Self::native(256)];
    /// The one tiling of the native NVFP4 kernel. L2 could not feed a narrower one.
    pub const NATIVE_FP4: Self = Self::native(256);

    /// The one tiling of the 4-bit `mma.sync` kernels. Each of its stages also has 4 KiB of scales.
    pub const BLOCK_SCALED: Self = Self { shared_bytes: 3 * (28 << 10), ..Self::TALL };

    const fn native(cols: usize) -> Self {
        Self { rows: 128, cols, shared_bytes: native::SHARED_BYTES as usize, threads: native::THREADS, cluster: 2 }
    }

    pub fn is_native(self) -> bool {
        self.cluster > 1
    }

    const fn ring([rows, cols, depth]: [usize; 3], stages: usize, threads: u32) -> Self {
        Self { rows, cols, shared_bytes: stages * (rows + cols) * depth * size_of::<u16>(), threads, cluster: 1 }
    }

    /// Returns the tiling of the kernel in `kernels/qmatmul.cu` that can run this layer, if one can.
    pub fn decoding(layer: &Linear) -> Option<Self> {
        const CHUNK: usize = 16;
        const ACTIVATIONS: usize = 2 * 128 * 64 * size_of::<u16>();
        const STAGING: usize = 64 * (128 + 8) * size_of::<f32>();

        let format = layer.weights[0].values.dtype;
        let k_block = format.block().0.max(64);
        let is_taken = format.is_packed()
            && !format.is_table_coded()
            && !format.is_low_bit()
            && layer.precision.quantised().is_none()
            && layer.x.cols.is_multiple_of(k_block)
            && layer.weight_rows().is_multiple_of(128)
            && layer.weights.iter().all(|w| w.values.dtype == format && w.rows().is_multiple_of(64) && w.runs() <= 1);
        is_taken.then(|| {
            let bytes = format.bytes(k_block);
            let slack = CHUNK.saturating_sub(1 << bytes.trailing_zeros());
            let pitch = ((slack + bytes).div_ceil(CHUNK) | 1) * CHUNK;
            let windows = if k_block == 64 { 1 } else { 2 };
            Self { shared_bytes: STAGING.max(ACTIVATIONS + windows * 128 * pitch), ..Self::SQUARE }
        })
    }

    /// Returns the tilings that have a kernel for a layer whose weights need no decoding.
    pub fn candidates(layer: &Linear) -> &'static [Self] {
        if layer.precision.is_four_bit() {
            return &[Self::BLOCK_SCALED];
        }
        let is_bf16 = [layer.x.dtype, layer.out.dtype] == [DType::BF16; 2];
        &Self::LINEAR[..match layer.epilogue {
            Epilogue::Residual { .. } if is_bf16 => 4,
            Epilogue::Plain { .. } if is_bf16 => 3,
            _ => 2,
        }]
    }

    /// Returns the tilings that have a native kernel for a layer.
    pub fn native_candidates(layer: &Linear) -> &'static [Self] {
        if layer.precision.is_four_bit() { &[Self::NATIVE_FP4] } else { &Self::NATIVE }
    }

    /// Returns the candidate that should finish first, by its fill and an estimate of its main loop's speed. `rows` are
    /// those of each layer of a pair.
    pub fn best(candidates: &[Self], rows: [usize; 2], cols: usize, dtype: DType, spec: GpuSpec) -> Self {
        // Loads for each MMA count only where MMAs leave no slack. No card halves those on integers.
        let is_tight = spec.full_rate || dtype == DType::I8;
        let speed = |tiling: Self| match (tiling.rows, is_tight) {
            (256, true) => 1.02,
            (256, false) => 0.0,
            (96, true) => 0.97,
            (96, false) => 0.98,
            (64, true) => 0.8,
            (64, false) => 0.9,
            _ => 1.0,
        };
        let score = |tiling: Self| speed(tiling) * tiling.fill(rows, cols, spec);
        candidates.iter().copied().max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap_or(Self::SQUARE)
    }

    /// Returns the best of [`Self::NATIVE`], for `layers` GEMMs of so many k-blocks each.
    pub fn best_native([rows, cols, layers]: [usize; 3], k_blocks: usize, spec: GpuSpec) -> Self {
        // The square tile loads half as much again for each MMA. On sm_90 it alone hides its epilogue, which takes the
        // wide one about as long as five k_blocks.
        let speeds = match spec.native() {
            Some(Instruction::Wgmma) => [0.9, k_blocks as f64 / (k_blocks + 5) as f64],
            _ => [0.75, 1.0],
        };
        let time = |tiling: Self| (layers * tiling.tiles(rows, cols)).div_ceil(spec.multiprocessors) * tiling.cols;
        let [square, wide] = [0, 1].map(|index| time(Self::NATIVE[index]) as f64 / speeds[index]);
        Self::NATIVE[usize::from(wide < square)]
    }

    /// Returns a persistent grid, in which each block takes tiles until none of the `tiles` is left.
    pub(super) fn persistent_shape(self, tiles: usize, spec: GpuSpec) -> LaunchShape {
        let blocks = tiles.min((spec.multiprocessors / self.cluster).max(1) * self.cluster);
        LaunchShape { grid: [blocks as u32, 1], threads: self.threads, shared_bytes: self.shared_bytes as u32 }
    }

    pub(super) fn clusters(self, rows: usize, cols: usize) -> usize {
        rows.div_ceil(self.cluster * self.rows) * cols.div_ceil(self.cols)
    }

    pub(super) fn launch_shape(self, rows: usize, cols: usize, layers: usize) -> LaunchShape {
        let grid = [self.tiles(rows, cols) as u32, layers as u32];
        LaunchShape { grid, threads: self.threads, shared_bytes: self.shared_bytes as u32 }
    }

    pub(super) fn tiles(self, rows: usize, cols: usize) -> usize {
        self.cluster * self.clusters(rows, cols)
    }

    /// Returns the useful share of the work that whole waves of whole tiles do.
    fn fill(self, rows: [usize; 2], cols: usize, spec: GpuSpec) -> f64 {
        let tiles = self.tiles(rows[0], cols) + self.tiles(rows[1], cols);
        spec.fill(tiles) * ((rows[0] + rows[1]) * cols) as f64 / (tiles * self.rows * self.cols) as f64
    }
}

/// Prints a tiling as the names of kernels spell it.
impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.rows, self.cols)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::DType::{BF16, I8};

    fn best(rows: usize, cols: usize, dtype: DType, spec: GpuSpec) -> Tiling {
        Tiling::best(&Tiling::LINEAR[..3], [rows, 0], cols, dtype, spec)
    }

    #[test]
    fn fill_matches_figures_worked_out_by_hand() {
        // 864 tiles in 7 waves of 142, and 432 in 4.
        assert!((Tiling::SQUARE.fill([4608, 0], 3072, GpuSpec::named("l40s")) - 864.0 / 994.0).abs() < 1e-12);
        assert!((Tiling::TALL.fill([4608, 0], 3072, GpuSpec::named("l40s")) - 432.0 / 568.0).abs() < 1e-12);
    }

    #[test]
    fn the_tall_tile_needs_full_rate_mmas_and_full_waves() {
        // 5184 tiles in 40 waves of 132, or 2592 in 20.
        let halved = GpuSpec { full_rate: false, ..GpuSpec::named("h100") };
        assert_eq!(best(4608, 18432, BF16, GpuSpec::named("h100")), Tiling::TALL);
        assert_eq!(best(4608, 18432, BF16, halved), Tiling::SQUARE);
        assert_eq!(best(4608, 18432, I8, halved), Tiling::TALL);
        assert_eq!(best(4608, 3072, BF16, GpuSpec::named("l40s")), Tiling::SQUARE);
    }

    #[test]
    fn the_short_tile_is_for_cards_that_square_tiles_fill_badly() {
        let best = |rows, card| Tiling::best(&Tiling::LINEAR, rows, 3072, BF16, GpuSpec::named(card));
        // 864 square tiles are 5.1 waves of 170 and 6.1 of 142, but 8 of 108.
        let choices = ["rtx5090", "l40s", "a100"].map(|card| best([4608, 0], card));
        assert_eq!(choices, [Tiling::SHORT, Tiling::SHORT, Tiling::TALL]);
        // 48 rows of short tiles are 9 whole waves of 128, but text and image apart take 49.
        assert_eq!([[4608, 0], [512, 4096]].map(|rows| best(rows, "rtx4090")), [Tiling::SHORT, Tiling::SQUARE]);
    }

    #[test]
    fn the_wide_native_tile_needs_full_waves_and_on_sm_90_a_long_k() {
        let width = |cols, depth: usize, spec| Tiling::best_native([4608, cols, 1], depth / 64, spec).cols;
        // 432 wide tiles are 3.3 waves of 132, and 2.9 of 148.
        assert_eq!([GpuSpec::named("h100"), GpuSpec::named("b200")].map(|spec| width(3072, 15360, spec)), [128, 256]);
        assert_eq!([1536, 6144].map(|depth| width(18432, depth, GpuSpec::named("h100"))), [128, 256]);
    }

    #[test]
    fn a_layer_with_too_few_tiles_takes_the_half_tile() {
        // A LoRA's down projection, a modulation, and 192 square tiles for 128 SMs.
        for (rows, cols) in [(4608, 32), (4, 18432), (1024, 3072)] {
            assert_eq!(best(rows, cols, BF16, GpuSpec::named("rtx4090")), Tiling::HALF, "{rows} x {cols}");
        }
    }
}
