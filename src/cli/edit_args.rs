//! The flags that bring pictures and adapters.

use std::path::PathBuf;

use clap::Args;

use super::picture_arg::{is_stdin, read};
use super::steering_args::SteeringArgs;
use crate::json::Steering;
use crate::store::LoraFolder;
use crate::{Error, Lora, Margins, MaskMarks, Options, ReferenceSize, Request, Result, Switch};

#[derive(Args)]
#[command(next_help_heading = "Editing and adapters")]
pub struct EditArgs {
    /// Start from this picture; - is stdin
    ///
    /// On FLUX.2 Dev, FLUX 3 and Kontext it is a reference, and may be repeated.
    #[arg(short, long, value_name = "FILE")]
    image: Vec<PathBuf>,

    /// How much of --image is redrawn, 0 to 1 [default: 0.75]
    ///
    /// For Fill the default is 1.
    #[arg(long, value_name = "X")]
    strength: Option<f64>,

    /// Repaint --image only where this has holes, or else is white
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,

    /// What marks the area in --mask
    #[arg(long, value_name = "WHAT", default_value = "auto", ignore_case = true)]
    mask_marks: MaskMarks,

    /// 0 gives the model's whole canvas, and does not keep --image pixel for pixel outside --mask
    #[arg(long, value_name = "WHEN", default_value = "1")]
    paste_back: Switch,

    /// Extend --image by so many pixels on each side, with flux-fill
    #[arg(long, value_name = "LEFT,TOP,RIGHT,BOTTOM", value_parser = margins, allow_hyphen_values = true)]
    outpaint: Option<Margins>,

    /// A picture to edit or draw from; may be repeated
    ///
    /// FLUX 3 takes ten, FLUX.2 Dev six, and Klein and Kontext four. Their order counts.
    #[arg(long, value_name = "FILE")]
    reference: Vec<PathBuf>,

    /// The size at which references are read
    #[arg(long, value_name = "SIZE", default_value = "auto", ignore_case = true)]
    reference_size: ReferenceSize,

    /// Apply this LoRA, LoKr, LoHa or DoRA; may be repeated
    #[arg(long, value_name = "FILE")]
    lora: Vec<PathBuf>,

    /// One scale for all adapters, or one for each [default: 1]
    ///
    /// For the LoRA of Canny or Depth the default is 0.85.
    #[arg(long, value_name = "X")]
    lora_scale: Vec<f32>,

    /// The folder whose LoRAs go by name, in --lora and as <lora:NAME:0.8> in a prompt
    ///
    /// The default is ComfyUI's or Forge's own, in --models-dir. A server's clients may name LoRAs only if this is given.
    #[arg(long, value_name = "DIR", hide_short_help = true)]
    pub lora_dir: Option<PathBuf>,

    /// Apply an adapter even if the model has no place for some of its tensors
    #[arg(long)]
    partial_lora: bool,

    #[command(flatten)]
    pub steering: SteeringArgs,
}

impl EditArgs {
    /// Returns how many of the pictures are to come from stdin.
    pub fn piped(&self) -> usize {
        self.image
            .iter()
            .chain(&self.mask)
            .chain(&self.reference)
            .chain(self.steering.pictures())
            .filter(|path| is_stdin(path))
            .count()
    }

    /// Reads the pictures into a request, but for the control and Redux pictures, which it returns.
    pub fn add_to(self, request: &mut Request, options: &mut Options) -> Result<Steering> {
        if self.piped() > 1 {
            return Err(Error::request("only one picture can be read from stdin. Name a file for the others"));
        }
        let scales = match (self.lora.len(), &self.lora_scale[..]) {
            (count, []) => vec![None; count],
            (count @ 1.., &[scale]) => vec![Some(scale); count],
            (count, scales) if scales.len() == count => scales.iter().copied().map(Some).collect(),
            (count, scales) => {
                let cause = format!("there are {} of --lora-scale and {count} of --lora", scales.len());
                return Err(Error::request(cause).and("Give one scale for each adapter, or one for all"));
            }
        };
        options.lora_dir = self.lora_dir;
        let folder = LoraFolder::named_or_usual(options)?;
        for (path, scale) in self.lora.into_iter().zip(scales) {
            let name = folder.as_ref().zip(path.to_str()).filter(|_| !path.exists());
            let found = name.map(|(folder, name)| folder.find(name)).transpose()?.flatten();
            request.loras.push(Lora::with_scale_if_given(found.unwrap_or(path), scale));
        }
        request.images = self.image.iter().map(|path| read(path, "--image")).collect::<Result<_>>()?;
        request.references = self.reference.iter().map(|path| read(path, "--reference")).collect::<Result<_>>()?;
        request.mask = self.mask.map(|path| read(&path, "--mask")).transpose()?;
        (request.strength, request.mask_marks) = (self.strength, self.mask_marks);
        (request.paste_back, request.partial_lora) = (self.paste_back != Switch::Off, self.partial_lora);
        (request.outpaint, request.reference_size) = (self.outpaint, self.reference_size);
        self.steering.read()
    }
}

/// Applies the tags in the prompt of a `run`. Without `--lora-dir`, those for a server are left for it to find.
pub fn apply_lora_tags(request: &mut Request, options: &Options, is_remote: bool) -> Result<()> {
    let folder = if is_remote { LoraFolder::named(options) } else { LoraFolder::named_or_usual(options) }?;
    folder.map_or(Ok(()), |folder| request.apply_lora_tags(None, |name| folder.require(name)))
}

fn margins(text: &str) -> Result<Margins, &'static str> {
    let sides = text.split(',').map(|side| side.trim().parse().ok()).collect::<Option<Vec<u32>>>();
    let sides = sides.and_then(|sides| <[u32; 4]>::try_from(sides).ok());
    sides.map(Margins::from).ok_or("expected four whole numbers of pixels, as in 256,0,256,0")
}
