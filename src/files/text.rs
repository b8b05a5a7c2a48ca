//! Text and JSON files, however an editor saved them.

use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// Far above any tokenizer, configuration or shard index. Mistral's tokenizer, the largest, is 20 MB.
const MAX_TEXT_BYTES: u64 = 128_000_000;
/// Each takes tens of bytes once it is parsed. The largest real file that we parse is CLIP's vocabulary, with 50,000.
const MAX_JSON_VALUES: usize = 1_000_000;

pub fn read_text(path: &Path) -> Result<String> {
    let (file, mut bytes) = (super::open(path)?, Vec::new());
    if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_TEXT_BYTES) {
        return Err(Error::file(path, "is over 128 MB, too large to be the JSON file that is expected here"));
    }
    (&file).read_to_end(&mut bytes).map_err(|error| Error::file(path, format_args!("cannot be read: {error}")))?;
    decode_text(&bytes).ok_or_else(|| Error::file(path, "is not text, but a JSON file is expected here"))
}

pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    parse_json(path, &read_text(path)?)
}

pub fn parse_json(path: &Path, text: &str) -> Result<serde_json::Value> {
    let parsed = check_json_size(text.as_bytes())
        .and_then(|()| serde_json::from_str(text).map_err(|error| format!("is not valid JSON: {error}")));
    parsed.map_err(|cause| Error::file(path, cause).and("Download it again"))
}

/// Counts values without parsing them: each follows a comma or an opening bracket.
pub fn check_json_size(json: &[u8]) -> Result<(), String> {
    let (mut bytes, mut values, mut is_in_string) = (json.iter(), 0, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => values += 1,
            _ => continue,
        }
        if values > MAX_JSON_VALUES {
            return Err(format!("has more than the limit of {MAX_JSON_VALUES} values in its JSON"));
        }
    }
    Ok(())
}

/// UTF-8, or UTF-16 with a byte-order mark. The mark is dropped.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (units, []) => char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<_, _>>().ok(),
        _ => None,
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(str::to_owned),
    }
}
