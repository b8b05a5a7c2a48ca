//! PEFT's configuration, which holds the alphas that it does not save as tensors.

use std::collections::HashMap;

use fancy_regex::{Regex, RegexBuilder};
use serde_json::Value;

use crate::io::Checkpoint;
use crate::{Result, files};

/// The file beside an adapter that may hold its alphas.
pub const PEFT_CONFIG: &str = "adapter_config.json";

/// Each is tried on every layer. Plain names, of which there may be one for every layer, do not count.
const MAX_EXPRESSIONS: usize = 64;
const MAX_EXPRESSION_BYTES: usize = 1000;

pub struct Settings {
    config: Value,
    /// By the key of their `alpha_pattern`.
    expressions: HashMap<String, Vec<(String, Regex)>>,
}

impl Settings {
    /// diffusers puts it in the file's metadata, with each key under a network's name. PEFT puts it beside the file.
    pub fn of(file: &Checkpoint) -> Result<Self> {
        let beside = file.path().with_file_name(PEFT_CONFIG);
        let mut config = match file.metadata("lora_adapter_metadata").and_then(Value::as_str) {
            Some(text) => files::parse_json(file.path(), text)?,
            None if file.path().ends_with("adapter_model.safetensors") && beside.exists() => files::read_json(&beside)?,
            None => Value::Null,
        };
        let tables = config.as_object_mut().into_iter().flatten().filter(|(key, _)| key.ends_with("alpha_pattern"));
        for table in tables.filter_map(|(_, table)| table.as_object_mut()) {
            *table = std::mem::take(table).into_iter().map(|(pattern, alpha)| (simplified(pattern), alpha)).collect();
        }
        let tables = config.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("alpha_pattern"));
        let patterns = tables
            .flat_map(|(key, table)| table.as_object().into_iter().flatten().map(move |(pattern, _)| (key, pattern)));
        let mut expressions = HashMap::<_, Vec<_>>::new();
        for (count, (key, pattern)) in patterns.filter(|(_, pattern)| !is_plain(pattern)).enumerate() {
            if count == MAX_EXPRESSIONS || pattern.len() > MAX_EXPRESSION_BYTES {
                let limit = format!("{MAX_EXPRESSIONS} regular expressions of {MAX_EXPRESSION_BYTES} bytes");
                return Err(file.error(format_args!("has an alpha_pattern past the limit of {limit}. Name the layers")));
            }
            let regex = compile(pattern).map_err(|error| file.error(unusable(pattern, error)))?;
            expressions.entry(key.clone()).or_default().push((pattern.clone(), regex));
        }
        Ok(Self { config, expressions })
    }

    /// The longest pattern that names the layer decides its alpha.
    pub fn scale(&self, layer: &str, rank: f32) -> Result<f32, String> {
        let network =
            layer.split('.').next().filter(|first| first.starts_with("text_encoder")).unwrap_or("transformer");
        let key = |name: &str| {
            Some(format!("{network}.{name}")).filter(|key| self.config.get(key).is_some()).unwrap_or(name.into())
        };
        let get = |name: &str| &self.config[key(name)];
        // To PEFT a pattern is a regular expression for the last parts of the name that the network itself uses.
        let own_name = ["base_model.model.", &format!("{network}.")]
            .iter()
            .fold(layer, |name, start| name.strip_prefix(start).unwrap_or(name));
        let whole = format!("^{own_name}");
        let mut matches = Vec::from_iter(layer.match_indices('.').map(|(dot, _)| &layer[dot + 1..]));
        matches.extend([layer, &whole]);
        for (pattern, regex) in self.expressions.get(&key("alpha_pattern")).into_iter().flatten() {
            matches.extend(regex.is_match(own_name).map_err(|error| unusable(pattern, error))?.then_some(&**pattern));
        }
        let table = get("alpha_pattern");
        let own = matches.into_iter().filter(|pattern| table.get(pattern).is_some()).max_by_key(|p| p.len());
        let divisor = if get("use_rslora") == true { rank.sqrt() } else { rank };
        Ok(own
            .map_or(get("lora_alpha"), |pattern| &table[pattern])
            .as_f64()
            .map_or(1.0, |alpha| alpha as f32 / divisor))
    }
}

/// A name, whole if it starts with `^`.
fn is_plain(pattern: &str) -> bool {
    !pattern.strip_prefix('^').unwrap_or(pattern).contains(['^', '$', '\\', '*', '+', '?', '[', '(', '|', '{'])
}

/// The plain name, if a pattern is one with its dots escaped or its end anchored.
fn simplified(pattern: String) -> String {
    Some(pattern.strip_suffix('$').unwrap_or(&pattern).replace(r"\.", "."))
        .filter(|name| is_plain(name))
        .unwrap_or(pattern)
}

fn compile(pattern: &str) -> Result<Regex, Box<fancy_regex::Error>> {
    let mut builder = RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$"));
    Ok(builder.backtrack_limit(10_000).delegate_size_limit(1 << 20).build()?)
}

fn unusable(pattern: &str, error: impl std::fmt::Display) -> String {
    format!("has the alpha_pattern {pattern:?}, which cannot be used: {error}. Name the layers instead")
}
