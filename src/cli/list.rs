//! `fluxcore list`.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};

use serde_json::{Value, json};

use super::console::{escaped, print, print_json};
use super::models_args::ListArgs;
use crate::flux::models::Part;
use crate::flux::models::catalogue::Tag;
use crate::store::{Content, Entry, Found, LoraFolder, Store, Variants};
use crate::{ByteSize, Options, Result};

/// A file in ComfyUI's or Forge's folders.
struct OwnFile<'a> {
    found: &'a Found,
    role: &'static str,
    description: String,
    /// For a model, its defaults and what it lacks.
    entry: Option<Entry>,
}

pub fn list(args: ListArgs) -> Result<()> {
    let options = Options { lora_dir: args.lora_dir, ..args.store.options() };
    let store = Store::new(&options);
    let entries = Tag::all().map(|tag| Entry::new(&store, tag, &Variants::default())).collect::<Result<Vec<_>>>()?;

    let (models, loras) = (store.scan()?, LoraFolder::named_or_usual(&options)?.map(|it| it.scan()).transpose()?);
    let scans = || [&models].into_iter().chain(&loras);
    scans().flat_map(|scan| scan.problems()).for_each(|problem| log::warn!("skipped {problem}"));
    // A LoRA that lies among the models has no name.
    let networks = models.usable().filter(|found| !matches!(found.content(), Content::Adapter(_)));
    let files = own_files(&store, networks.chain(loras.iter().flat_map(|scan| scan.usable())))?;

    if args.json {
        let tags = entries.iter().map(|entry| json!(entry));
        return print_json(&Value::from_iter(tags.chain(files.iter().map(OwnFile::json))));
    }
    let own = (!files.is_empty()).then(|| table_of_files(&files));
    print(&Vec::from_iter([table_of_tags(&entries)].into_iter().chain(own)).join("\n\n"))
}

/// Describes the files, with the models first.
fn own_files<'a>(store: &Store, all: impl Iterator<Item = &'a Found>) -> Result<Vec<OwnFile<'a>>> {
    // Transformers of the same shapes lack the same parts.
    let (mut files, mut entries) = (Vec::new(), BTreeMap::new());
    for found in all {
        let mut description = found.header.as_ref().map(|header| header.description.clone()).unwrap_or_default();
        let (role, entry) = match found.content() {
            Content::Transformer(own) => {
                let bundled = Vec::from_iter(own.bundled.iter().map(|part| part.name())).join(", ");
                description.extend((!bundled.is_empty()).then(|| format!(", with {bundled}")));
                let entry = match entries.entry(own) {
                    Occupied(known) => known.into_mut(),
                    Vacant(new) => new.insert(Entry::lending_to(store, &found.file.path, own)?),
                };
                (Part::Transformer.name(), Some(entry.clone()))
            }
            Content::Part(network) => (network.part.name(), None),
            Content::Adapter(_) | Content::Other => ("lora", None),
        };
        files.push(OwnFile { found, role, description, entry });
    }
    files.sort_by_key(|file| file.entry.is_none());
    Ok(files)
}

impl OwnFile<'_> {
    /// A model has all the fields of a tag.
    fn json(&self) -> Value {
        let mut json = self.entry.as_ref().map_or(json!({"downloaded": true}), |entry| json!(entry));
        let fields = [
            ("name", json!(self.found.name)),
            ("role", json!(self.role)),
            ("path", json!(self.found.file.path.to_string_lossy())),
            ("description", json!(self.description)),
            ("licence", json!("unknown")),
            ("size_bytes", json!(self.found.file.bytes)),
        ];
        fields.into_iter().for_each(|(name, value)| json[name] = value);
        json
    }
}

fn table_of_tags(entries: &[Entry]) -> String {
    let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
    let row = |[name, size, remaining, gated, description]: [&str; 5]| {
        format!("{name:width$}  {size:>9}  {remaining:>11}  {gated:5}  {description}")
    };
    let mut rows = vec![row(["NAME", "SIZE", "TO DOWNLOAD", "GATED", "DESCRIPTION (LICENCE)"])];
    for entry in entries {
        let (description, gated) =
            (format!("{} ({})", entry.description, entry.licence), if entry.gated { "yes" } else { "no" });
        rows.push(row([&entry.name, &size(entry.size_bytes), &remaining(entry), gated, &description]));
    }
    rows.join("\n")
}

fn table_of_files(files: &[OwnFile]) -> String {
    let name = |file: &OwnFile| escaped(&file.found.name).replace('\n', "\\n");
    let width = files.iter().map(|file| name(file).chars().count()).max().unwrap_or(0);
    let row = |[name, size, remaining, description]: [&str; 4]| {
        format!("{name:width$}  {size:>9}  {remaining:>11}  {description}")
    };
    let mut rows = vec![row(["FILE", "SIZE", "TO DOWNLOAD", "DESCRIPTION"])];
    for file in files {
        let remaining = file.entry.as_ref().map(remaining).unwrap_or_default();
        rows.push(row([&name(file), &size(Some(file.found.file.bytes)), &remaining, &file.description]));
    }
    rows.join("\n")
}

fn remaining(entry: &Entry) -> String {
    if entry.downloaded { "installed".into() } else { size(entry.remaining_download_bytes) }
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or("unknown".into(), |bytes| ByteSize(bytes).to_string())
}
