//! System prompts: a file of them, which is the user's or the one published with FLUX 3, and our own.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::question::Question;
use crate::base::files;
use crate::flux::models::catalogue::File;
use crate::store::Store;
use crate::{Error, ErrorKind, Options, Result};

const REPOSITORY: &str = "black-forest-labs/flux-3-image-klein-pup";
const NAME: &str = "system_prompts.json";
const MODES: [&str; 4] = ["t2i", "i2i", "t2i_bbox", "i2i_bbox"];

const DRAW: &str = "\
You write prompts for an image generator. The user says what they want a picture of, and you reply with the prompt \
for it. Keep everything that they ask for, and settle what they leave open. Start with the subject. Then give its \
look, its place in the frame, the setting, the light, and the medium or style. Name only things that can be seen, and \
say what is there, never what is absent. Copy any lettering exactly, in double quotes.";

const EDIT: &str = "\
You write instructions for an image editor, which will get the same pictures as you. The user says what they want \
done, and you reply with the instruction for it. Keep everything that they ask for, and change nothing else. Point to \
each thing by how it looks, and to each picture by its number, as in \"image 1\". Say exactly how the result should \
look, and then what must stay as it is. Copy any lettering exactly, in double quotes.";

/// Returns our system prompt, for a model that has none of its own.
pub fn own(question: &Question) -> String {
    // T5 takes about 1.5 tokens for a word, and language models overrun a count of words.
    let words = question.text_tokens / 3 / 10 * 10;
    let task = if question.references.is_empty() { DRAW } else { EDIT };
    format!("{task} Write one paragraph of plain English, of at most {words} words, with nothing before or after it.")
}

/// Finds FLUX 3's system prompts where a model's files are found, or else downloads them.
pub fn published(options: &Options) -> Result<PathBuf> {
    let (repo, name, path) = (REPOSITORY.into(), NAME.into(), Path::new("shared/flux3").join(NAME));
    let (store, file) = (Store::new(options), File { repo, name, path, bytes: None, sha256: None, gated: false });
    if let Some(path) = store.find(&file) {
        return Ok(path);
    }
    if options.hub.offline && store.damage(&file).is_none() {
        let cause = format!("this model's system prompts, {NAME} from {REPOSITORY}, are missing and downloads are off");
        let fix = "Expand once without --offline or HF_HUB_OFFLINE, or give a copy with --expand-system";
        return Err(Error::new(ErrorKind::InvalidFile, cause).and(fix));
    }
    let pulled = store.pull(&[&file], |_| ControlFlow::Continue(()));
    pulled.map_err(|error| error.and("--expand-system takes a copy of that file")).map(|()| store.target(&file))
}

/// A file of system prompts.
pub struct SystemPrompts {
    path: PathBuf,
    /// An object with an entry for each mode, or one string for all.
    content: Value,
}

impl SystemPrompts {
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path).map_err(|error| error.and("Check --expand-system"))?;
        let is_json = path.extension().is_some_and(|end| end == "json") || text.trim_start().starts_with('{');
        let content = if is_json { files::parse_json(path, &text)? } else { text.trim().into() };
        let prompts = Self { path: path.into(), content };
        if MODES.iter().all(|mode| prompts.entry(mode).is_err()) {
            let fix = format!("Give --expand-system plain text, or JSON with the entries {}", MODES.join(", "));
            return Err(Error::file(path, "holds no system prompt").and(fix));
        }
        Ok(prompts)
    }

    pub fn entry(&self, mode: &str) -> Result<&str> {
        let text = self.content.as_str().or_else(|| self.content[mode].as_str());
        let missing =
            || Error::file(&self.path, format_args!("has no system prompt `{mode}`, which this request needs"));
        text.filter(|text| !text.trim().is_empty())
            .ok_or_else(|| missing().and("Name a file that has it with --expand-system"))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn the_published_prompts_are_downloaded_once_and_never_offline() {
        let (folder, hub) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut options = Options { models_dir: folder.path().into(), mold_models_dir: None, ..Options::default() };
        options.hub.endpoint = format!("http://{}", hub.local_addr().unwrap());
        (options.hub.cache_dir, options.hub.offline) = (None, true);
        assert!(published(&options).unwrap_err().to_string().contains("--expand-system"));

        let hub = std::thread::spawn(move || {
            for method in ["HEAD", "GET"] {
                let (mut stream, body) = (hub.accept().unwrap().0, r#"{"t2i": "Draw.", "i2i": "Edit."}"#);
                let head = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
                let path = "/black-forest-labs/flux-3-image-klein-pup/resolve/main/system_prompts.json";
                assert_eq!(Vec::from_iter(head)[0], format!("{method} {path} HTTP/1.1"));
                let (length, body) = (body.len(), if method == "GET" { body } else { "" });
                write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
                    .unwrap();
            }
        });
        options.hub.offline = false;
        let path = published(&options).unwrap();
        hub.join().unwrap();
        options.hub.offline = true;
        assert_eq!(published(&options).unwrap(), path);

        let prompts = SystemPrompts::read(&path).unwrap();
        assert_eq!(prompts.entry("i2i").unwrap(), "Edit.");
        assert!(prompts.entry("t2i_bbox").unwrap_err().to_string().contains("`t2i_bbox`"));
    }
}
