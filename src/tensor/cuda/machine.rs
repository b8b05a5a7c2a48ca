//! What the choice of kernels needs to know of a card.

use super::Instruction;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    pub multiprocessors: usize,
    /// GeForce cards run MMAs that accumulate in FP32 at half the rate of others with the same architecture.
    pub full_rate: bool,
    pub native: Option<Instruction>,
}

impl Machine {
    pub const RTX_3090: Self = Self { multiprocessors: 82, full_rate: false, native: None };
    pub const RTX_4090: Self = Self { multiprocessors: 128, full_rate: false, native: None };
    pub const RTX_5090: Self = Self { multiprocessors: 170, full_rate: false, native: None };
    pub const L40S: Self = Self { multiprocessors: 142, full_rate: true, native: None };
    pub const H100: Self = Self { multiprocessors: 132, full_rate: true, native: Some(Instruction::Wgmma) };
    pub const B200: Self = Self { multiprocessors: 148, full_rate: true, native: Some(Instruction::Tcgen05) };

    /// The cards that can be planned for without being at hand, each with its GiB of memory.
    pub const KNOWN: [(&str, Self, u64); 6] = [
        ("rtx3090", Self::RTX_3090, 24),
        ("rtx4090", Self::RTX_4090, 24),
        ("rtx5090", Self::RTX_5090, 32),
        ("l40s", Self::L40S, 45),
        ("h100", Self::H100, 80),
        ("b200", Self::B200, 179),
    ];

    /// The share of the SMs' turns that so many equal blocks use.
    pub fn fill(self, blocks: usize) -> f64 {
        blocks as f64 / blocks.next_multiple_of(self.multiprocessors) as f64
    }
}
