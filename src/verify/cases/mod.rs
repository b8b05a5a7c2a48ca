//! The table of cases.

mod attention;
mod full_card;
mod image;
mod int8_attention;
mod linear;
mod low_bit;
mod norm;
mod pointwise;
mod quantised;
mod table;

pub use self::full_card::full_card_cases;
use self::table::Table;
use super::Case;

/// Returns the cases that are small enough for any device.
pub fn cases() -> Vec<Case> {
    let mut table = Table::default();
    for add in [
        linear::add,
        quantised::add,
        low_bit::add,
        image::add,
        attention::add,
        int8_attention::add,
        norm::add,
        pointwise::add,
    ] {
        add(&mut table);
    }
    table.0
}
