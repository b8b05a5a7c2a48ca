//! Reads the picture that a flag names.

use std::io::{self, IsTerminal};
use std::path::Path;

use crate::{Error, Picture, Result};

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn read(path: &Path, flag: &str) -> Result<Picture> {
    match is_stdin(path) {
        true if io::stdin().is_terminal() => {
            Err(Error::request(format_args!("{flag} - reads stdin, which is a terminal. Pipe a picture in")))
        }
        true => Picture::read("stdin", io::stdin().lock()),
        false if path.is_file() => Picture::open(path),
        false => Picture::open(path).map_err(|error| error.and(format_args!("Check {flag}"))),
    }
}
