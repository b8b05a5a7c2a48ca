//! Attention in 8 bits.

use crate::tensor::View;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantiseHeads {
    pub out: View,
}

impl QuantiseHeads {
    pub(super) fn operands(&self) -> Vec<View> {
        todo!()
    }

    pub(super) fn check(&self) {
        todo!()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Int8Attention {
    pub keys: usize,
    pub out: View,
}

impl Int8Attention {
    pub(super) fn operands(&self) -> Vec<View> {
        todo!()
    }

    pub(super) fn check(&self) {
        todo!()
    }
}
