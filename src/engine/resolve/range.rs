//! Refuses a setting that is out of its range.

use std::ops::RangeInclusive;

use crate::base::message::{Setting, message};
use crate::{Error, Result};

pub fn within<T: PartialOrd + std::fmt::Display>(setting: Setting, value: T, range: RangeInclusive<T>) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(Error::request(message!("{} {value} is out of range. Use {least} to {most}", setting)))
}
