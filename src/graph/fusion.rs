//! Moves a quantisation into the norm or the epilogue that makes its input, where nothing else reads that input.
//!
//! Each rounds to BF16 before it quantises, so the result is the same to the bit.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use super::Graph;
use crate::tensor::op::{NormKind, Op, Quantise, RowNorm, Scheme};
use crate::tensor::{DType, View};

/// An operation's index in the segment, and its index within a pair.
type Place = (usize, usize);

impl Graph {
    pub(super) fn fuse_quantisations(&mut self) {
        let mut users = HashMap::<_, Vec<(Place, View)>>::new();
        let mut quantisations = Vec::new();
        for (index, op) in self.open.iter().enumerate() {
            for (part, op) in op.parts().iter().enumerate() {
                for view in op.views().into_iter().filter(|view| self.layer_inputs.contains(&view.buffer)) {
                    users.entry(view.buffer).or_default().push(((index, part), view));
                }
                if let Op::Quantise(op @ Quantise { columns: None, projection: None, .. }) = op {
                    quantisations.push(((index, part), *op));
                }
            }
        }
        let mut fused = Vec::new();
        for (place, op) in quantisations {
            let all = users.get(&op.x.buffer).into_iter().flatten();
            let others = Vec::from_iter(all.filter(|(other, view)| *other != place && shares_rows(*view, op.x)));
            if others.iter().all(|(other, view)| self.op_at(*other).output() == *view) {
                match self.fuse(op, others.into_iter().map(|(producer, _)| *producer)) {
                    Some(rest) => *self.op_at(place) = rest.into(),
                    None => fused.push(place),
                }
            }
        }
        self.remove(&fused);
    }

    fn op_at(&mut self, (index, part): Place) -> &mut Op {
        &mut self.open[index].parts_mut()[part]
    }

    /// Gives columns to the producers that can take them, from the last column back. Returns what is left to do.
    fn fuse(&mut self, mut op: Quantise, producers: impl DoubleEndedIterator<Item = Place>) -> Option<Quantise> {
        for place in producers.rev() {
            match (self.op_at(place), op.scheme) {
                (Op::RowNorm(norm @ RowNorm { kind: NormKind::Modulated { .. }, .. }), scheme)
                    if norm.out == op.x && (op.out.dtype.has_trailer() || op.out.dtype == DType::NVFP4) =>
                {
                    (norm.scheme, norm.out) = (Some(scheme), op.out);
                    return None;
                }
                (Op::Linear(layer), Scheme::Blocks(scales)) if layer.can_quantise_output() => {
                    let (first, end) = (op.x.cols.saturating_sub(layer.out.cols), op.x.cols);
                    if scales.per_row().is_none() && layer.out == op.x.slice_cols(first..end) {
                        (layer.out, layer.out_scales) =
                            (op.out.slice_cols(first..end), Some(scales.slice_cols(first..end)));
                        if first == 0 {
                            return None;
                        }
                        let scheme = Scheme::Blocks(scales.slice_cols(0..first));
                        op = Quantise::new(op.x.slice_cols(0..first), scheme, op.out.slice_cols(0..first));
                    }
                }
                _ => {}
            }
        }
        Some(op)
    }

    /// Removes operations, which are listed in order, and renumbers all that refers to the rest.
    fn remove(&mut self, places: &[Place]) {
        let mut new_indices = vec![0];
        for (index, op) in mem::take(&mut self.open).into_iter().enumerate() {
            let is_kept = |part: &usize| places.binary_search(&(index, *part)).is_err();
            match Vec::from_iter((0..op.parts().len()).filter(is_kept))[..] {
                [] => {}
                [part] => self.open.push(op.parts()[part].clone()),
                _ => self.open.push(op),
            }
            new_indices.push(self.open.len());
        }
        let renumber = |ops: &mut Range<usize>| *ops = new_indices[ops.start]..new_indices[ops.end];
        self.uses.iter_mut().for_each(|layer| renumber(&mut layer.ops));
        self.marks.get_mut(&self.segments.len()).into_iter().flatten().for_each(|(_, ops)| renumber(ops));
    }
}

fn shares_rows(a: View, b: View) -> bool {
    let [a, b] = [a, b].map(|view| view.offset / view.pitch..view.offset / view.pitch + view.rows);
    a.start < b.end && b.start < a.end
}
