//! Puts a quantisation in front of the operands of an 8- or 4-bit GEMM.

use super::Graph;
use crate::Precision;
use crate::tensor::op::{BlockScales, Epilogue, Linear, Op, OuterScale, Projection, Quantise, Repack, Scheme, Weight};
use crate::tensor::{DType, View, low_bit};

impl Graph {
    /// Appends what turns a layer's BF16 input into the operands of its GEMM and of its low-rank branch.
    pub(super) fn prepare_input(&mut self, layer: &mut Linear) {
        let projection =
            layer.down.take().zip(layer.low_rank.as_ref()).map(|(down, low)| Projection { down, out: low.x });
        if layer.precision.is_four_bit() && layer.x_scales.is_none() {
            return self.quantise_in_blocks(layer, projection);
        }
        self.project(layer.x, projection);
        if let Some(dtype) = layer.precision.quantised().filter(|_| layer.x.dtype == DType::BF16) {
            layer.x = self.quantised(layer.x, dtype, self.own_rotation(layer));
        }
    }

    /// Returns the rotation that an INT8 layer's weights were stored in, if its GEMM can take all their own values.
    pub(super) fn own_rotation(&self, layer: &Linear) -> Option<usize> {
        let rotation = layer.weights[0].rotation.filter(|_| layer.precision == Precision::Int8);
        let keeps_values = |&weight: &Weight| {
            let is_taken = weight.values.dtype == DType::I8 || Repack::takes(weight, DType::I8);
            is_taken && weight.rotation == rotation && self.patches(weight).is_empty()
        };
        rotation.filter(|_| layer.weights.iter().all(keeps_values))
    }

    /// Returns `x` quantised to 8 bits.
    pub(super) fn quantised(&mut self, x: View, dtype: DType, rotation: Option<usize>) -> View {
        let scheme = Scheme::Rows { rotation };
        let earlier = self.quantisations_of(x).find(|op| (op.out.dtype, op.scheme) == (dtype, scheme));
        earlier.map(|op| op.out).unwrap_or_else(|| {
            let out = self.temporary(dtype, x.rows, x.cols + Quantise::TRAILER);
            self.open.push(Quantise::new(x, scheme, out).into());
            out
        })
    }

    fn quantise_in_blocks(&mut self, layer: &mut Linear, mut projection: Option<Projection>) {
        let (x, Weight { values, columns, calibration, .. }) = (layer.x, layer.weights[0]);
        let shift = calibration.unwrap_or_default().shift;
        let dtype = if shift == 0.0 { values.dtype } else { DType::UINT4 };
        // Matrices that read one input were calibrated on the same values. Were they not, the largest scale clips none.
        let scales = layer.weights.iter().map(|weight| weight.calibration?.input_scale);
        let fixed = scales.reduce(|a, b| Some(a?.max(b?))).flatten();
        if fixed.is_none() {
            // The kernel that projects holds no whole row, and so cannot find a row's scale.
            self.project(x, projection.take());
        }
        let is_same = |op: &&Quantise| {
            let own = op.scheme.blocks().map(|scales| scales.per_row().is_none().then(|| scales.fixed()));
            projection.is_none() && (op.out.dtype, op.columns, own) == (dtype, columns, Some(fixed))
        };
        let earlier = self.quantisations_of(x).find(is_same).copied();
        let op = earlier.unwrap_or_else(|| {
            let (bands, words) = low_bit::scales_shape(dtype, x.rows, x.cols);
            let (out, blocks) = (self.temporary(dtype, x.rows, x.cols), self.temporary(DType::F32, bands, words));
            let outer =
                fixed.map_or_else(|| OuterScale::PerRow(self.temporary(DType::F32, 1, x.rows)), OuterScale::Fixed);
            let op =
                Quantise { x, scheme: Scheme::Blocks(BlockScales { blocks, outer }), shift, columns, projection, out };
            self.open.push(op.into());
            op
        });
        (layer.x, layer.x_scales) = (op.out, op.scheme.blocks());
    }

    /// Appends the narrow GEMM of a low-rank branch.
    fn project(&mut self, x: View, projection: Option<Projection>) {
        self.open.extend(projection.map(|Projection { down, out }| Linear::new(x, [down], Epilogue::NONE, out).into()));
    }

    /// Returns the quantisations of `x` since it was last written, so that consecutive layers can share one. A weight is
    /// never written, and has none: one that was kept from an earlier use would outlive the scratch.
    fn quantisations_of(&self, x: View) -> impl Iterator<Item = &Quantise> {
        let is_current = move |op: &&Op| op.output().buffer != x.buffer && self.entry_at(x.buffer).is_none();
        let since_written = self.open.iter().rev().flat_map(Op::parts).take_while(is_current);
        since_written.filter_map(move |op| if let Op::Quantise(op) = op { (op.x == x).then_some(op) } else { None })
    }
}
