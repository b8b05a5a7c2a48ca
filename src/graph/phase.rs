//! A segment with parts that the host may leave out.
//!
//! It is still one segment, so its memory, its FLOP and what it streams are planned as those of a whole run.

use std::ops::Range;

/// The phases of a segment. Two phases share a streamable group only if they share a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// All that is in no other phase, up to the optional one. It is the whole of most segments.
    Opening,
    /// The ControlNet of the condition with this index, which runs only in some steps.
    Control(usize),
    /// What the host decides on, once it has seen what the opening made.
    Optional,
    /// All that follows the optional phase.
    Closing,
}

/// The operations of a segment that were given a phase, in order.
pub(super) type Marks = Vec<(Phase, Range<usize>)>;
