//! `fluxcore info` for an image.

use std::io::Read;
use std::path::Path;

use serde_json::Value;

use super::record::Record;
use super::{console, picture_arg};
use crate::base::files;
use crate::engine::resolve::Source;
use crate::{Picture, Result, json};

/// These fields come first, and the others follow by name.
const FIRST: [&str; 9] =
    ["prompt", "original_prompt", "negative_prompt", "model", "seed", "width", "height", "steps", "guidance"];
const LABEL_WIDTH: usize = 21;

/// Opens what a word names, if its content or its extension is that of an image.
pub fn open(word: &str) -> Result<Option<Picture>> {
    let (path, mut head) = (Path::new(word), [0; 16]);
    let is_image = match files::open(path).map(|mut file| file.read_exact(&mut head)) {
        _ if matches!(Source::new(word), Ok(Source::Tag(_) | Source::Demo | Source::Folder(_))) => false,
        // A safetensors file starts with a length, which may look like any short signature.
        Ok(Ok(())) if head[8] != b'{' && image::guess_format(&head).is_ok() => true,
        _ => path.extension().is_some_and(|end| json::image_format(&end.to_string_lossy()).is_ok()),
    };
    (is_image || picture_arg::is_stdin(path)).then(|| picture_arg::read(path, "the name")).transpose()
}

pub fn show(image: &Picture, as_json: bool) -> Result<()> {
    let (_, fields) = Record::read(image)?;
    if as_json {
        return console::print_json(&fields);
    }
    let mut fields = Vec::from_iter(fields);
    fields.sort_by_key(|(name, _)| FIRST.iter().position(|first| first == name).unwrap_or(FIRST.len()));
    let line = |(name, value): &(String, Value)| {
        let text = plain(value).replace('\n', &format!("\n{:LABEL_WIDTH$}", ""));
        console::escaped(format!("{name:LABEL_WIDTH$}{text}").trim_end())
    };
    console::print(&Vec::from_iter(fields.iter().map(line)).join("\n"))
}

/// Numbers share a line, and each file has its own.
fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            Vec::from_iter(items.iter().map(plain)).join(if items.iter().all(Value::is_number) { "," } else { "\n" })
        }
        Value::Object(fields) => {
            let others = fields.iter().filter(|(key, _)| *key != "name");
            let others = others.map(|(key, value)| format!("{key} {}", plain(value)));
            Vec::from_iter(fields.get("name").map(plain).into_iter().chain(others)).join(", ")
        }
        other => other.to_string(),
    }
}
