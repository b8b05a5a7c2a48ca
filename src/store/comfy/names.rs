//! A file's names: any ending of its path, with or without its extension.

use std::collections::{HashMap, HashSet};

use super::walk::WeightsFile;
use crate::io::file_names::weights_stem;
use crate::{Error, Result};

const MAX_CHOICES_SHOWN: usize = 20;

fn endings(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(slash, _)| &path[slash + 1..]).chain([path])
}

/// Returns the one file that has this name. Its case counts only where it tells files apart.
pub fn find<'a>(files: impl Iterator<Item = &'a WeightsFile> + Clone, name: &str) -> Result<Option<&'a WeightsFile>> {
    // ComfyUI on Windows writes backslashes into its workflows.
    let wanted = name.replace('\\', "/");
    let has = |file: &WeightsFile, is_same: fn(&str, &str) -> bool| {
        endings(&file.relative).any(|ending| is_same(ending, &wanted) || is_same(weights_stem(ending), &wanted))
    };
    let tests: [&dyn Fn(&WeightsFile) -> bool; 3] =
        [&|file| file.relative == wanted, &|file| has(file, |a, b| a == b), &|file| {
            has(file, str::eq_ignore_ascii_case)
        }];
    for test in tests {
        let mut seen = HashSet::new();
        match Vec::from_iter(files.clone().filter(|file| test(file) && seen.insert(file.identity())))[..] {
            [] => {}
            [only] => return Ok(Some(only)),
            ref several => {
                let shown = Vec::from_iter(several.iter().take(MAX_CHOICES_SHOWN).map(|file| &*file.relative));
                let cause = format!("{name:?} is the name of {} files", several.len());
                return Err(Error::request(cause).and(format_args!("Give one of {}", shown.join(", "))));
            }
        }
    }
    Ok(None)
}

/// Returns the shortest name, with its extension, by which [`find`] finds each file.
pub fn shortest<'a>(files: &[&'a WeightsFile]) -> Vec<&'a str> {
    let mut bearers = HashMap::<_, HashSet<_>>::new();
    for file in files {
        endings(&file.relative).for_each(|ending| _ = bearers.entry(ending).or_default().insert(file.identity()));
    }
    let own = |file: &'a WeightsFile| endings(&file.relative).find(|ending| bearers[ending].len() == 1);
    files.iter().map(|file| own(file).unwrap_or(&file.relative)).collect()
}
