//! Element types, including the GGUF block formats.

use std::fmt;

/// How values are stored. Block formats pack runs of a row together with their scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[allow(non_camel_case_types, reason = "these are the formats' published names")]
pub enum DType {
    F32,
    F16,
    BF16,
    U8,
    /// INT8, which occurs only in the rows that [`Quantise`](super::op::Quantise) makes.
    #[serde(skip)]
    I8,
    /// E4M3, which likewise occurs only in quantised rows.
    #[serde(skip)]
    F8,
    /// E4M3 as checkpoints store it: the `fn` variant, which has no infinities.
    F8_E4M3,
    F8_E5M2,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    /// E2M1 codes, high nibble first. This and the types below are the [low-bit](super::low_bit) ones.
    NVFP4,
    /// Signed codes, low nibble first.
    INT4,
    /// Unsigned codes, low nibble first.
    UINT4,
    /// Indices into a table of sixteen levels, high nibble first. bitsandbytes' FP4 differs only in its table.
    NF4,
    /// E4M3 with a power of two for each 32 values.
    MXFP8,
    /// INT8 as checkpoints store it.
    INT8,
}

impl DType {
    pub const BLOCKS: [Self; 12] = {
        use DType::*;
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
    };
    pub const FP8: [Self; 2] = [Self::F8_E4M3, Self::F8_E5M2];
    pub const LOW_BIT: [Self; 6] = [Self::NVFP4, Self::INT4, Self::UINT4, Self::NF4, Self::MXFP8, Self::INT8];

    /// Returns the number of values and of bytes in a block. A plain type has blocks of one value.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::U8 | Self::I8 | Self::F8 | Self::F8_E4M3 | Self::F8_E5M2 | Self::MXFP8 | Self::INT8 => (1, 1),
            Self::NVFP4 | Self::INT4 | Self::UINT4 | Self::NF4 => (2, 1),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
        }
    }

    /// Whether each row ends with a trailer that holds its scale.
    pub const fn has_trailer(self) -> bool {
        matches!(self, Self::I8 | Self::F8)
    }

    /// Whether it is one of the FP8 formats that weights are stored in.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8_E4M3 | Self::F8_E5M2)
    }

    /// Whether its codes take their scales from other tensors, as [`low_bit`](super::low_bit) describes.
    pub const fn is_low_bit(self) -> bool {
        matches!(self, Self::NVFP4 | Self::INT4 | Self::UINT4 | Self::NF4 | Self::MXFP8 | Self::INT8)
    }

    /// Whether it is a format for weights that is smaller than BF16.
    pub const fn is_packed(self) -> bool {
        self.block().0 > 1 || self.is_fp8() || self.is_low_bit()
    }

    /// Whether its values are looked up in a table, which costs too much for a GEMM's main loop.
    pub const fn is_table_coded(self) -> bool {
        matches!(self, Self::IQ4_NL | Self::IQ4_XS)
    }

    /// Returns the size of so many values, which must be whole blocks.
    #[inline]
    pub fn bytes(self, values: usize) -> usize {
        let (block_values, block_bytes) = self.block();
        assert!(values.is_multiple_of(block_values), "{values} values are not whole blocks of {self}");
        values / block_values * block_bytes
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
