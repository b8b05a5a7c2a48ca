//! `fluxcore list`.

use super::console::{print, print_json};
use super::models_args::ListArgs;
use crate::flux::models::catalogue::Tag;
use crate::store::{Entry, Store, Variants};
use crate::{ByteSize, Result};

pub fn list(args: ListArgs) -> Result<()> {
    let options = args.store.options();
    let store = Store::new(&options);
    let entries = Tag::all().map(|tag| Entry::new(&store, tag, &Variants::default())).collect::<Result<Vec<_>>>()?;
    if args.json {
        return print_json(&entries);
    }
    let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
    let row = |[name, size, remaining, gated, description]: [&str; 5]| {
        format!("{name:width$}  {size:>9}  {remaining:>11}  {gated:5}  {description}")
    };
    let mut rows = vec![row(["NAME", "SIZE", "TO DOWNLOAD", "GATED", "DESCRIPTION (LICENCE)"])];
    for entry in &entries {
        let [size, remaining] = [entry.size_bytes, entry.remaining_download_bytes].map(size);
        let remaining = if entry.downloaded { "installed" } else { &remaining };
        let description = format!("{} ({})", entry.description, entry.licence);
        rows.push(row([&entry.name, &size, remaining, if entry.gated { "yes" } else { "no" }, &description]));
    }
    print(&rows.join("\n"))
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or("unknown".into(), |bytes| ByteSize(bytes).to_string())
}
