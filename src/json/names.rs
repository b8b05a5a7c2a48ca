//! The names of a request's fields: mold's, and the spellings that other tools use for the same settings.

use crate::Error;

/// The type of a field's value. It says how to parse the text that a form or a spreadsheet gives.
#[derive(Clone, Copy, PartialEq)]
pub enum FieldType {
    Text,
    Integer,
    Float,
    Switch,
    /// An object or a list, in JSON. One name alone may stand for it.
    Nested,
    /// A list of numbers, in JSON or with commas between them. One alone may stand for it.
    Numbers,
}

pub struct Field {
    pub name: &'static str,
    pub kind: FieldType,
    pub aliases: &'static [&'static str],
}

const fn field(name: &'static str, kind: FieldType, aliases: &'static [&'static str]) -> Field {
    Field { name, kind, aliases }
}

const FIELDS: &[Field] = {
    use FieldType::*;
    &[
        field("prompt", Text, &[]),
        field("negative_prompt", Text, &["negative"]),
        field("boxes", Nested, &["box"]),
        field("expand", Switch, &[]),
        field("model", Text, &[]),
        field("kind", Text, &[]),
        field("width", Integer, &[]),
        field("height", Integer, &[]),
        field("size", Text, &[]),
        field("steps", Integer, &["num_inference_steps", "num_steps"]),
        field("sigmas", Numbers, &[]),
        field("shift", Float, &[]),
        field("guidance", Float, &["guidance_scale"]),
        field("seed", Integer, &[]),
        field("batch_size", Integer, &["batch", "n", "num_images", "num_images_per_prompt"]),
        field("output_format", Text, &["format"]),
        field("embed_metadata", Switch, &[]),
        field("source_image", Text, &["image", "init_image"]),
        field("strength", Float, &["denoising_strength"]),
        field("mask_image", Text, &["mask"]),
        field("mask_marks", Text, &[]),
        field("paste_back", Switch, &[]),
        field("outpaint", Numbers, &[]),
        field("edit_images", Nested, &[]),
        field("reference_size", Text, &[]),
        field("control_image", Nested, &["control", "control_images"]),
        field("control_model", Nested, &[]),
        field("control_preprocess", Nested, &[]),
        field("control_scale", Numbers, &["controlnet_conditioning_scale"]),
        field("control_start", Numbers, &["control_guidance_start"]),
        field("control_end", Numbers, &["control_guidance_end"]),
        field("control_mode", Numbers, &[]),
        field("redux_image", Nested, &["redux", "redux_images"]),
        field("redux_scale", Numbers, &[]),
        field("lora", Nested, &[]),
        field("loras", Nested, &[]),
        field("lora_scale", Float, &[]),
        field("partial_lora", Switch, &[]),
        field("precision", Text, &[]),
        field("fast", Switch, &[]),
        field("step_cache", Float, &[]),
        field("dev_padding", Text, &[]),
        field("preview", Switch, &[]),
        field("name", Text, &["output"]),
    ]
};

impl Field {
    pub fn all() -> &'static [Self] {
        FIELDS
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        FIELDS.iter().find(|field| field.spellings().any(|known| known == name))
    }

    /// Finds the field for a column's heading, which may be in any case, with spaces or nothing between its words.
    pub fn headed(heading: &str) -> Option<&'static Self> {
        let letters = |name: &str| String::from_iter(name.chars().filter(|c| c.is_alphanumeric())).to_lowercase();
        let wanted = letters(heading);
        FIELDS.iter().find(|field| field.spellings().any(|known| letters(known) == wanted))
    }

    fn spellings(&self) -> impl Iterator<Item = &'static str> {
        [self.name].into_iter().chain(self.aliases.iter().copied())
    }

    /// Returns the error for an unknown name, which suggests the nearest field.
    pub fn unknown(name: &str) -> Error {
        let name = String::from_iter(name.chars().take(100));
        let distance = |known: &&str| strsim::osa_distance(known, &name.to_lowercase());
        let nearest = FIELDS.iter().flat_map(Field::spellings).min_by_key(distance);
        let names = Vec::from_iter(FIELDS.iter().map(|field| field.name));
        let fix = match nearest.filter(|known| distance(known) <= 2.min(known.len() / 2)) {
            Some(known) => format!("Did you mean `{known}`?"),
            None => format!("Leave it out. The fields are {}", names.join(", ")),
        };
        Error::request(format_args!("there is no field `{name}`. {fix}"))
    }
}
