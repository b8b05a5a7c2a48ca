//! The expanded prompts of the jobs that are being rendered. All the images of a job share one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::Unit;
use crate::Result;
use crate::base::lock;

/// A job's caption, which the first of its images to need it asks for.
pub type Caption = Arc<OnceLock<Result<String>>>;

/// For each line that is expanded, how many of its images have yet to start, and its caption.
pub struct Captions(Mutex<HashMap<usize, (usize, Caption)>>);

impl Captions {
    pub fn new(units: &[&Unit]) -> Self {
        let mut lines = HashMap::<_, (usize, Caption)>::new();
        units.iter().filter(|unit| unit.is_expanded).for_each(|unit| lines.entry(unit.line).or_default().0 += 1);
        Self(Mutex::new(lines))
    }

    /// Returns a unit's share of its job's caption. The last share is not kept, so a long batch holds only a few.
    pub fn take(&self, unit: &Unit) -> Caption {
        let mut lines = lock(&self.0);
        let (left, caption) = lines.remove(&unit.line).unwrap_or_default();
        if left > 1 {
            lines.insert(unit.line, (left - 1, caption.clone()));
        }
        caption
    }
}
