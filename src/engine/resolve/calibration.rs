//! Four-bit activations give a good picture only with weights that were quantised for them.

use crate::base::message::{Setting, message};
use crate::flux::nn::transformer::Transformer;
use crate::tensor::DType;
use crate::{Error, Precision, Result};

/// Returns the format that `precision` multiplies in, if some of a transformer's layers were calibrated for it.
pub fn calibrated_format(transformer: &Transformer, precision: Precision) -> Option<DType> {
    let mut calibrated = transformer.block_matrices().filter(|matrix| matrix.calibration.is_some());
    precision.quantised().filter(|&format| calibrated.any(|matrix| matrix.dtype == format))
}

/// Refuses a 4-bit precision for a model whose file is in another `format`.
pub(super) fn check_calibration(precision: Precision, model: &str, format: Option<DType>) -> Result<()> {
    let needed = match precision {
        _ if !precision.is_four_bit() || format == precision.quantised() => return Ok(()),
        Precision::Fp4 => "an NVFP4 file, such as flux-dev:nvfp4 or one of Nunchaku's FP4 files",
        _ => "one of Nunchaku's INT4 files",
    };
    let cause = message!("{} {precision}: {model} has no layers that were calibrated for it", Setting::PRECISION);
    Err(Error::request(cause).and(message!("Use {needed}, or set {} instead", Setting::FAST)))
}
