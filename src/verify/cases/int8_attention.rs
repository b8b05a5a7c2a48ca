//! Attention in 8 bits.

use super::table::Table;

pub(super) fn add(_: &mut Table) {}
