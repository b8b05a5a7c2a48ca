//! Holds a request that repeats an image to that image's parts, which a host or a server would otherwise choose.

use super::ModelFiles;
use crate::{Error, Request, Result};

pub fn check(request: &Request, model_files: &ModelFiles) -> Result<()> {
    for (part, expected) in &request.expected_parts {
        let found = model_files.replaced.iter().find(|(name, _)| name == part);
        let found = found.map(|(_, path)| path.file_name().unwrap_or_default().to_string_lossy().into_owned());
        if found != *expected {
            let [expected, found] = [expected, &found].map(|name| name.as_deref().unwrap_or("the model's own"));
            let flag = if part == "redux" { "redux-model".into() } else { part.replace('_', "-") };
            let cause = format!("the image's {part} was {expected}, but this render would use {found}");
            return Err(Error::request(cause).and(format_args!("Give either with --{flag}, to the server too if any")));
        }
    }
    Ok(())
}
