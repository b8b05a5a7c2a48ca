//! An image's parameters in the forms that other tools read. Each says less than [`Parameters`] does, and is never read back.

use serde::Serialize;

use crate::io::file_names::weights_stem;
use crate::{AppliedLora, ImageFormat, Parameters};

/// Civitai takes a line that starts with one of these for something other than the prompt.
const LINE_MARKERS: [&str; 3] = ["Steps: ", "Template: ", "Negative Template: "];

pub fn software(parameters: &Parameters) -> String {
    format!("fluxcore {}", parameters.version)
}

/// Returns A1111's `parameters` text, with at most `max_chars` of each prompt.
pub fn a1111(parameters: &Parameters, max_chars: usize) -> String {
    let Parameters { prompt, negative_prompt, model, loras, steps, guidance, seed, width, height, .. } = parameters;
    let mut text = inert(prompt, max_chars);
    text.extend(loras.iter().map(|AppliedLora { name, scale }| format!(" <lora:{}:{scale}>", plain_name(name))));
    if let Some(negative) = negative_prompt.as_ref().filter(|negative| !negative.is_empty()) {
        text += &format!("\nNegative prompt: {}", inert(negative, max_chars));
    }
    // To Forge, the CFG scale is that of a second pass on the negative prompt, and FLUX's own guidance has another name.
    let guidance = match negative_prompt {
        Some(_) => format!("CFG scale: {guidance}"),
        None => format!("CFG scale: 1, Distilled CFG Scale: {guidance}"),
    };
    let model = plain_name(parameters.replaced.get("transformer").unwrap_or(model));
    text +=
        &format!("\nSteps: {steps}, Sampler: Euler, {guidance}, Seed: {seed}, Size: {width}x{height}, Model: {model}");
    text.extend(parameters.strength.map(|strength| format!(", Denoising strength: {strength}")));
    text + ", RNG: CPU, Version: " + &software(parameters)
}

/// The format has no escapes, so words that its parsers would take for structure are changed as little as will do.
fn inert(prompt: &str, max_chars: usize) -> String {
    let prompt = String::from_iter(prompt.chars().take(max_chars)).replace("Negative prompt:", "negative prompt:");
    let indented = |line: &str| match LINE_MARKERS.iter().any(|marker| line.starts_with(marker)) {
        true => format!(" {line}"),
        false => line.into(),
    };
    Vec::from_iter(prompt.split('\n').map(indented)).join("\n")
}

/// Civitai reads a quoted value as a nested list, so a name gives up what would need quotes. A tag stays a tag.
fn plain_name(name: &str) -> String {
    weights_stem(name).replace(|c: char| c.is_control() || ",:\"<>".contains(c), "-")
}

/// The part of mold's `OutputMetadata` that applies to FLUX.
#[derive(Serialize)]
struct MoldMetadata<'a> {
    prompt: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    negative_prompt: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    original_prompt: Option<String>,
    model: &'a str,
    seed: u64,
    steps: u32,
    guidance: f32,
    width: u32,
    height: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    strength: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_image_name: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    loras: Vec<MoldLora<'a>>,
    output_format: &'static str,
    version: String,
}

#[derive(Serialize)]
struct MoldLora<'a> {
    path: &'a str,
    scale: f32,
}

/// Returns the JSON of `mold:parameters`.
pub fn mold(parameters: &Parameters, format: ImageFormat) -> String {
    let Parameters { seed, steps, guidance, width, height, strength, .. } = *parameters;
    // mold reads a backslash in a prompt as an escape, even after JSON's own.
    let escaped = |prompt: &String| prompt.replace('\\', r"\\");
    let metadata = MoldMetadata {
        prompt: escaped(&parameters.prompt),
        negative_prompt: parameters.negative_prompt.as_ref().map(escaped),
        original_prompt: parameters.original_prompt.as_ref().map(escaped),
        model: &parameters.model,
        seed,
        steps,
        guidance,
        width,
        height,
        strength,
        source_image_name: parameters.source_image.as_deref(),
        loras: parameters.loras.iter().map(|lora| MoldLora { path: &lora.name, scale: lora.scale }).collect(),
        output_format: format.name(),
        version: software(parameters),
    };
    serde_json::to_string(&metadata).expect("strings and numbers always serialise")
}
