//! Finds the networks that read a request's control and Redux pictures.

use std::path::{Path, PathBuf};

use super::Source;
use super::location::{Location, existing};
use crate::base::message::{Setting, message};
use crate::flux::models::Part;
use crate::flux::models::catalogue::{REDUX_MODEL, Tag};
use crate::{Control, Error, Result};

/// Returns where a tag's own add-on is, if it has that one.
pub fn of_tag(tag: Tag, part: Part, source: &Source) -> Option<Location> {
    let published = Location::Published(tag.component(part)?, tag);
    Some(if matches!(source, Source::Synthetic(_)) { Location::Synthetic(tag) } else { published })
}

/// Returns the name of a control's ControlNet and where it is, or `None` if the transformer itself is to read it.
pub fn controlnet(control: &Control, tag: Tag, source: &Source) -> Result<Option<(String, Location)>> {
    let published = |tag: Tag| of_tag(tag, Part::ControlNet, source).map(|location| (tag.to_string(), location));
    let Some(name) = &control.model else { return Ok(published(tag)) };
    if let Some(found) = Tag::parse(name).ok().and_then(published) {
        return Ok(Some(found));
    }
    let path = Path::new(name);
    if path.symlink_metadata().is_err() && !name.contains(['/', '.']) {
        let tags = Vec::from_iter(Tag::all().filter_map(published).map(|(name, _)| name)).join(", ");
        let cause = message!("{} {name:?} is not a file or the tag of a ControlNet", Setting::CONTROL_MODEL);
        return Err(Error::request(cause).and(format_args!("Use one of {tags}")));
    }
    // Every ControlNet's weights are published under the same name, so its folder tells more.
    let is_anonymous =
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("diffusion_pytorch_model"));
    let named = path.parent().filter(|folder| is_anonymous && folder.file_name().is_some()).unwrap_or(path);
    let location = Location::Path(existing(path, &Part::ControlNet.flag())?);
    Ok(Some((Source::Transformer(named.into()).name(), location)))
}

/// Returns where Redux's two networks are, given any path for each.
pub fn redux(projector: Option<PathBuf>, encoder: Option<PathBuf>, source: &Source) -> [(Part, Location); 2] {
    let within = |path: &Option<PathBuf>, part: Part| Some(path.as_ref()?.join(part.folder())).filter(|it| it.is_dir());
    let encoder = within(&encoder, Part::ReduxEncoder).or(encoder).or(within(&projector, Part::ReduxEncoder));
    let projector = within(&projector, Part::Redux).or(projector);
    let tag = Tag::parse(REDUX_MODEL).expect("it is in the catalogue");
    let published = |part| of_tag(tag, part, source).expect("that tag has both");
    [(Part::Redux, projector), (Part::ReduxEncoder, encoder)]
        .map(|(part, path)| (part, path.map_or_else(|| published(part), Location::Path)))
}
