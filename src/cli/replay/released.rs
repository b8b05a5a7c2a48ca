//! The images that have no `revision`. The version that made them drew other pixels from some of the same settings.

use clap::ArgMatches;

use super::flags::is_typed;
use crate::cli::original::Original;
use crate::cli::record::Record;
use crate::engine::resolve::ModelFiles;
use crate::flux::models::adapter::Adapter;
use crate::{Request, Result};

/// Rewrites such a record as one that asks for the same picture today.
pub fn translate(record: &mut Record) {
    if record.revision.is_some() {
        return;
    }
    // The steps that ran were rounded up.
    let steps = f64::from(record.steps.max(1));
    record.strength = record.strength.map(|strength| (steps - (steps - steps * strength).trunc()) / steps);
    record.paste_back = record.mask.as_ref().map(|_| false);
    // An adapter's tensors that had no place were left out.
    record.partial_lora = !record.loras.is_empty();
}

/// Refuses an inpainting, unless the user names its mask, and so accepts today's reading of it.
pub fn check_mask(Original { image, record }: &Original, typed: &ArgMatches) -> Result<()> {
    if record.revision.is_some() || record.mask.is_none() || is_typed(typed, "mask") || is_typed(typed, "reference") {
        return Ok(());
    }
    let cause = "was inpainted by an earlier version, which repainted less at the edges of a mask";
    Err(image.error(cause).and("To repaint all that the mask touches, give it with --mask"))
}

/// Refuses files of which that version ignored a part, unless the user names them.
pub fn check_files(
    Original { image, record }: &Original,
    request: &Request,
    model: Option<&ModelFiles>,
    typed: &ArgMatches,
) -> Result<()> {
    if record.revision.is_some() {
        return Ok(());
    }
    let mut loras = request.loras.iter().filter(|_| !is_typed(typed, "lora"));
    if let Some(lora) = loras.find(|lora| Adapter::open(&lora.path).is_ok_and(|adapter| adapter.replaces_norms())) {
        let cause = format!("was made by an earlier version, which left out the norms in {}", lora.path.display());
        return Err(image.error(cause).and("To apply all of that adapter, give it with --lora"));
    }
    if model.is_some_and(|files| files.schedule != files.model.kind.spec().schedule) && !is_typed(typed, "shift") {
        let cause =
            format!("was made by an earlier version, which ignored the scheduler's settings in {}", record.model);
        return Err(image.error(cause).and("To follow them, name the model yourself"));
    }
    Ok(())
}
