//! Launches for attention in 8 bits.

use super::Launch;
use crate::tensor::Bindings;
use crate::tensor::cuda::Dispatcher;
use crate::tensor::op::{Int8Attention, QuantiseHeads};

pub(super) fn quantise_heads(_: &QuantiseHeads, _: &Bindings) -> Vec<Launch> {
    todo!()
}

impl Dispatcher {
    pub(super) fn int8_attention(&self, _: &Int8Attention, _: &Bindings) -> Launch {
        todo!()
    }
}
