//! Whether a file is whole, when the catalogue has no size to compare it with.

use std::path::Path;

use serde::de::IgnoredAny;

use super::receipt;
use crate::Error;
use crate::base::files;
use crate::flux::models::catalogue::File;
use crate::io::Checkpoint;

/// Returns what is wrong with such a file in a models folder. One with a receipt was checked when it was downloaded.
/// Any other must speak for itself: a checkpoint's header gives its length, and JSON that is cut off does not parse.
pub fn of(models_dir: &Path, file: &File) -> Option<Error> {
    let path = models_dir.join(&file.path);
    if file.bytes.is_some() || !path.is_file() || receipt::is_ours(models_dir, file) {
        return None;
    }
    let damage = match path.extension()?.to_str()? {
        "safetensors" | "gguf" => Checkpoint::open_shards(&[path]).err()?,
        "json" => {
            let cause = serde_json::from_str::<IgnoredAny>(&files::read_text(&path).ok()?).err()?;
            Error::file(&path, format_args!("is not whole JSON: {cause}. Download the file again"))
        }
        _ => return None,
    };
    Some(damage.and("`fluxcore pull` replaces no file, so remove this one first"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_of_unknown_size_is_damaged_until_its_last_brace() {
        let folder = tempfile::tempdir().unwrap();
        let (repo, name) = ("a/b".into(), String::from("tokenizer.json"));
        let file = File { repo, path: name.clone().into(), name, bytes: None, sha256: None, gated: false };
        for (text, is_whole) in [("", false), (r#"{"model":{}"#, false), (r#"{"model":{}}"#, true)] {
            std::fs::write(folder.path().join(&file.path), text).unwrap();
            assert_eq!(of(folder.path(), &file).is_none(), is_whole, "{text}");
        }
    }
}
