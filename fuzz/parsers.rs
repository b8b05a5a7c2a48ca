//! Fuzzes the subject that the variable `SUBJECT` names. `scripts/fuzz` runs it.

#![no_main]

#[path = "../tests/cli/parsers/low_bit.rs"]
mod low_bit;
#[path = "../tests/cli/parsers/subjects.rs"]
mod subjects;

use std::sync::LazyLock;

static SUBJECT: LazyLock<fn(&[u8]) -> bool> = LazyLock::new(|| match std::env::var("SUBJECT").as_deref() {
    Ok("container") => subjects::container,
    Ok("weights") => subjects::weights,
    Ok("low_bit") => low_bit::layer,
    Ok("adapter") => subjects::adapter,
    Ok("jobs") => subjects::jobs,
    Ok("request") => subjects::request,
    other => panic!("SUBJECT is {other:?}, which names none"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    SUBJECT(bytes);
});
