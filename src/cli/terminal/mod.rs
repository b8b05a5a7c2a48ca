//! Pictures on the terminal that stderr is. viuer, the usual crate for this, writes only to stdout.

mod drawing;
pub mod live;

pub use self::drawing::Terminal;
