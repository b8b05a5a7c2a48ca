//! A job file, and the request that each of its lines makes.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokenizers::NormalizedString;

use super::Defaults;
use super::naming::split_extension;
use super::table::{Table, trimmed};
use crate::base::files;
use crate::base::message::{Audience, Spell};
use crate::flux::models::catalogue::Tag;
use crate::flux::models::demo;
use crate::json::{self, Fields, ImageSpec, Pairs, Resolver};
use crate::store::{LoraFolder, Store};
use crate::{Error, Options, Picture, Result, boxes};

const MAX_BYTES: u64 = 256_000_000;
/// This is twice the longest prompt and negative prompt, with every byte escaped.
const MAX_LINE_BYTES: usize = 2_000_000;
/// Empty lines count too, and a spreadsheet may save a million of them.
const MAX_LINES: usize = 5_000_000;
pub(super) const MAX_IMAGES: usize = 1_000_000;
pub(super) const MAX_PROBLEMS_SHOWN: usize = 50;

pub struct Jobs {
    /// The file's name in messages.
    label: String,
    /// The folder that the jobs' paths are relative to.
    folder: PathBuf,
    /// The jobs with their line numbers, in order.
    lines: Vec<(usize, Line)>,
    defaults: Defaults,
    /// The settings that say where models go by their names.
    options: Option<Options>,
    loras: Option<LoraFolder>,
}

enum Line {
    Prompt(String),
    Json(String),
    Row(Result<Pairs>),
}

impl Jobs {
    /// Reads a job file. The path `-` means stdin.
    pub fn read(path: &Path, defaults: Defaults) -> Result<Self> {
        let (is_piped, mut bytes) = (path == Path::new("-"), Vec::new());
        let path = if is_piped { Path::new("stdin") } else { path };
        let read = match is_piped {
            true => std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes),
            false => std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)),
        };
        if read.map_err(|error| Error::unreadable(path, error))? as u64 > MAX_BYTES {
            return Err(Error::file(path, "is over the limit of 256 MB. Split it"));
        }
        Self::parse(path, &bytes, defaults)
    }

    /// Parses a job file. `path` only gives the file's name, extension and folder.
    pub fn parse(path: &Path, bytes: &[u8], defaults: Defaults) -> Result<Self> {
        if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
            return Err(Error::file(path, "is a workbook or a document. Save it as CSV UTF-8, or as plain text"));
        }
        let text = files::decode_text(bytes).map_err(|cause| Error::file(path, cause))?;
        // Every kind of line end, some doubled by a careless copy, becomes `\n`.
        let text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
        if text.bytes().filter(|&byte| byte == b'\n').count() > MAX_LINES {
            return Err(Error::file(path, format_args!("has more than the limit of {MAX_LINES} lines. Split it")));
        }
        let lines = (1..).zip(text.lines().map(trimmed)).filter(|(_, line)| !line.is_empty());
        if let Some((number, _)) = lines.clone().find(|(_, line)| line.len() > MAX_LINE_BYTES) {
            return Err(Error::file(path, format!("line {number} is over the limit of 2 MB. Write one job on each")));
        }
        // A prompt may itself be JSON, but then it has no field of that name.
        let is_job = |(_, line): (usize, &str)| {
            let keys = ["\"prompt\":", "'prompt':", "“prompt”:", "{prompt:"];
            let tight = line.starts_with(['{', '[', '"']).then(|| line.replace(' ', ""));
            tight.is_some_and(|line| keys.iter().any(|key| line.contains(key)))
        };
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let [is_named_json, is_named_table] = [["jsonl", "ndjson", "json"], ["csv", "tsv", "tab"]]
            .map(|known| known.iter().any(|known| extension == *known));
        let table =
            (!is_named_json).then(|| Table::find(&text)).flatten().filter(|table| is_named_table || table.is_evident());
        let is_json = is_named_json || lines.clone().any(is_job);
        let jobs: Box<dyn Iterator<Item = _>> = match (&table, lines.clone().next().map_or("", |(_, first)| first)) {
            (Some(table), _) => Box::new(table.jobs().map(|(number, pairs)| (number, Line::Row(pairs)))),
            (_, first) if first.starts_with("{\\rtf") => {
                return Err(Error::file(path, "is rich text. Save it as plain text"));
            }
            (_, first) if is_json && (first.starts_with('[') || first == "{") => {
                let fix = "Write each job as an object on a line of its own";
                return Err(Error::file(path, "is one JSON document").and(fix));
            }
            _ if is_json => Box::new(lines.map(|(number, line)| (number, Line::Json(line.into())))),
            _ if is_named_table => {
                let fix = "Put a row of headings above the jobs, or name it .txt if each line is only a prompt";
                return Err(Error::file(path, "has no column that is headed `prompt`").and(fix));
            }
            _ => Box::new(lines.map(|(number, line)| (number, Line::Prompt(boxes::unescaped(line))))),
        };
        let lines = Vec::from_iter(jobs.take(MAX_IMAGES + 1));
        let (label, folder) = (path.display().to_string(), path.parent().unwrap_or(path).to_owned());
        match lines.len() {
            0 => Err(Error::file(path, "has no jobs. Write a prompt, a JSON object or a table's row on each line")),
            1..=MAX_IMAGES => Ok(Self { label, folder, lines, defaults, options: None, loras: None }),
            _ => Err(Error::file(path, format_args!("has more than the limit of {MAX_IMAGES} jobs. Split it"))),
        }
    }

    /// Lets jobs name the models and LoRAs in the folders that these options give.
    pub fn with_folders(self, options: &Options) -> Result<Self> {
        Ok(Self { loras: LoraFolder::named_or_usual(options)?, options: Some(options.clone()), ..self })
    }

    /// Parses the job on a line. It reads the pictures each time, so that a long file need not keep them.
    pub(super) fn job(&self, line: usize) -> Result<(Fields, ImageSpec)> {
        let mut fields = self.lines[self.lines.partition_point(|(number, _)| *number < line)].1.fields()?;
        // A Mac may spell an accent as a character of its own.
        let composed = |text: Option<String>| text.map(|text| NormalizedString::from(text).nfc().get().to_owned());
        (fields.prompt, fields.negative_prompt) = (composed(fields.prompt), composed(fields.negative_prompt));
        fields.resolve(&self.defaults, self).map(|spec| (fields, spec))
    }

    /// Returns a job's model, as the line or the flag spelt it.
    pub(super) fn model_of<'a>(&'a self, fields: &'a Fields) -> &'a str {
        fields.model.as_ref().unwrap_or(&self.defaults.request.model)
    }

    pub fn place(&self, line: usize) -> String {
        format!("{}, line {line}", self.label)
    }

    /// Returns one error that lists these problems by line, if there are any.
    pub fn refuse(&self, problems: BTreeMap<usize, Error>) -> Result<()> {
        if problems.is_empty() {
            return Ok(());
        }
        let shown = problems.iter().take(MAX_PROBLEMS_SHOWN);
        let shown = shown.map(|(line, error)| format!("\n  line {line}: {}", error.spell(Audience::JobFile)));
        let rest = problems.len().checked_sub(MAX_PROBLEMS_SHOWN + 1).map(|rest| format!("\n  and {} more", rest + 1));
        let (label, list) = (&self.label, String::from_iter(shown.chain(rest)));
        Err(Error::request(format_args!("{label} has errors, so nothing was rendered:{list}")))
    }

    pub(super) fn for_each(&self, mut check: impl FnMut(usize, &Fields, &ImageSpec) -> Result<()>) -> Result<()> {
        let (mut problems, mut reported) = (BTreeMap::new(), Instant::now());
        for &(line, _) in &self.lines {
            if reported.elapsed() > Duration::from_secs(10) {
                log::info!("checking {}", self.place(line));
                reported = Instant::now();
            }
            let checked = self.job(line).and_then(|(fields, spec)| check(line, &fields, &spec));
            problems.extend(checked.err().map(|error| (line, error)));
        }
        self.refuse(problems)
    }
}

impl Line {
    fn fields(&self) -> Result<Fields> {
        let mut fields = match self {
            Self::Prompt(prompt) => Fields { prompt: Some(prompt.clone()), ..Fields::default() },
            Self::Json(text) => Fields::new(json::pairs(text)?)?,
            Self::Row(pairs) => Fields::new(pairs.clone()?)?,
        };
        if let Some((_, extension)) = fields.name.as_deref().and_then(split_extension) {
            let format = fields.output_format.get_or_insert_with(|| extension.into());
            if json::image_format(format)? != json::image_format(extension)? {
                return Err(Error::request("the extension of `name` contradicts `output_format`. Change one of them"));
            }
        }
        Ok(fields)
    }
}

impl Resolver for Jobs {
    fn model(&self, name: &str) -> Result<String> {
        let is_settled = name == demo::NAME || Tag::parse(name).is_ok() || self.folder.join(name).exists();
        let listed =
            self.options.as_ref().filter(|_| !is_settled).map(|options| Store::new(options).listed_model(name));
        listed.transpose()?.flatten().map_or_else(|| self.controlnet(name), Ok)
    }

    fn controlnet(&self, name: &str) -> Result<String> {
        let path = self.folder.join(name);
        let is_path = name != demo::NAME && Tag::parse(name).is_err() && (path.exists() || name.contains('/'));
        Ok(if is_path && !name.is_empty() { path.display().to_string() } else { name.into() })
    }

    fn lora(&self, name: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        let named = self.loras.as_ref().filter(|_| !path.exists()).map(|folder| folder.find(name));
        Ok(named.transpose()?.flatten().unwrap_or(path))
    }

    fn tagged_lora(&self, name: &str) -> Result<PathBuf> {
        let absent = || Error::request("the prompt has a <lora:...> tag. Name the folder of LoRAs with --lora-dir");
        self.loras.as_ref().ok_or_else(absent)?.require(name)
    }

    fn picture(&self, _: &str, name: &str) -> Result<Picture> {
        let has_backslash = name.contains(|c: char| c == '\\' || c.is_control());
        let fix = "Write a path with /, not with a backslash";
        Picture::open(self.folder.join(name)).map_err(|error| if has_backslash { error.and(fix) } else { error })
    }
}
