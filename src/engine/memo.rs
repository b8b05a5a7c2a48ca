//! The networks and tokenizers that an engine has open.
//!
//! All other reuse rests on this. Weights and prompts are recognised by the very objects that they came from, and a part
//! is the same object again only while none of its files has changed.

use std::any::Any;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Mutex;

use super::lock;
use crate::Result;
use crate::flux::catalogue::Part;
use crate::io::Stamp;

/// For each part; the VAE's halves count apart. An open network holds only mappings, and a tokenizer up to about 100 MB.
const CAPACITY: usize = 8;

#[derive(PartialEq)]
pub struct Fingerprint {
    /// `None` for adapters.
    pub part: Option<Part>,
    pub name: String,
    pub files: Vec<(PathBuf, Option<Stamp>)>,
}

impl Fingerprint {
    pub fn read_as(self, what: impl Display) -> Self {
        Self { name: format!("{} as {what}", self.name), ..self }
    }

    fn supersedes(&self, other: &Self) -> bool {
        self.name == other.name && self.files.iter().map(|file| &file.0).eq(other.files.iter().map(|file| &file.0))
    }
}

/// The most recently used last.
#[derive(Default)]
pub struct Memo {
    entries: Mutex<Vec<(Fingerprint, Box<dyn Any + Send>)>>,
    /// Two threads that opened the same files would each have an object of their own, and so weights of their own.
    opening: Mutex<()>,
}

impl Memo {
    /// `fingerprint` must have been taken before `open` reads anything.
    pub fn get<T: Clone + Send + 'static>(
        &self,
        fingerprint: Fingerprint,
        open: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let known = || {
            let entries = lock(&self.entries);
            entries.iter().find(|entry| entry.0 == fingerprint).and_then(|entry| entry.1.downcast_ref().cloned())
        };
        let (value, _opening): (T, _) = match known() {
            Some(value) => (value, None),
            None => {
                let opening = lock(&self.opening);
                (known().map_or_else(open, Ok)?, Some(opening))
            }
        };

        let (mut entries, part) = (lock(&self.entries), fingerprint.part);
        entries.retain(|(other, _)| other.part != part || !fingerprint.supersedes(other));
        entries.push((fingerprint, Box::new(value.clone())));
        let of_part = Vec::from_iter((0..entries.len()).filter(|&index| entries[index].0.part == part));
        if of_part.len() > CAPACITY {
            entries.remove(of_part[0]);
        }
        Ok(value)
    }
}
