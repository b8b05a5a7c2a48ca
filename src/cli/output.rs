//! Where images go. Every name is checked before any work, and a file appears whole or not at all.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::NamedTempFile;

use super::args::{Format, OutputArgs};
use super::original::Original;
use crate::api::Encoding;
use crate::base::files;
use crate::io::file_names::weights_stem;
use crate::{Error, ImageFormat, Result, json};

impl From<Format> for ImageFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Png => Self::Png,
            Format::Jpeg => Self::Jpeg,
            Format::Webp => Self::WebP,
        }
    }
}

pub struct Output {
    /// The path of each image, or `None` for stdout.
    paths: Option<Vec<PathBuf>>,
    pub encoding: Encoding,
    pub overwrite: bool,
    original: Option<Original>,
}

impl Output {
    pub fn new(args: OutputArgs, model: &str, batch: u32) -> Result<Self> {
        let given = args.output.unwrap_or_default();
        let refuse = |cause: &str| Error::request(format_args!("--output {}: {cause}", given.display()));
        let is_folder = given.as_os_str().is_empty() || given.as_os_str().as_bytes().ends_with(b"/") || given.is_dir();

        let extension = given.extension().filter(|_| !is_folder).map(|e| e.to_string_lossy().to_lowercase());
        let named = extension.as_deref().map(json::image_format);
        let format = match (named, args.format.map(ImageFormat::from)) {
            (Some(Ok(named)), Some(chosen)) if named != chosen => {
                return Err(refuse("its extension contradicts --format. Change one of them"));
            }
            (Some(Ok(format)), _) | (_, Some(format)) => format,
            (None, None) => ImageFormat::Png,
            (Some(Err(_)), None) => {
                return Err(refuse("unknown extension. Use .png, .jpg or .webp, or choose with --format"));
            }
        };

        let paths = if ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].map(Path::new).contains(&&*given) {
            if batch > 1 {
                return Err(refuse("stdout takes one image, and --batch makes several. Name a file"));
            }
            if io::stdout().is_terminal() {
                return Err(refuse("stdout is a terminal. Redirect it, or name a file"));
            }
            None
        } else {
            let base = if is_folder { given.join(default_name(model, format)) } else { given.clone() };
            let paths = if batch == 1 { vec![base] } else { (0..batch).map(|i| suffixed(&base, i)).collect() };
            for path in &paths {
                check_writable(path, args.overwrite || is_folder)?;
            }
            let captured = fs::read_link("/proc/self/fd/1").unwrap_or_default();
            if captured.extension().is_some_and(|end| json::image_format(&end.to_string_lossy()).is_ok()) {
                log::warn!("{} gets the image's path, and not the image. Pass -o - for that", captured.display());
            }
            Some(paths)
        };
        let metadata = !args.no_metadata && super::config::embeds_metadata();
        let (overwrite, original) = (args.overwrite && !is_folder, args.original);
        Ok(Self { paths, encoding: Encoding::new(format, metadata), overwrite, original })
    }

    /// Returns the path of a batch's images, without their numbers or their extension.
    pub fn batch_stem(&self) -> Option<PathBuf> {
        let first = self.paths.as_ref().filter(|paths| paths.len() > 1)?.first()?;
        let folder = first.parent()?;
        let stem = first.file_stem()?.as_bytes().strip_suffix(b"-0")?;
        Some(folder.join(std::ffi::OsStr::from_bytes(stem)))
    }

    /// Writes the file of the image with this index in the batch, and prints its path.
    pub fn write(&self, index: usize, bytes: &[u8]) -> Result<()> {
        if let Some(original) = self.original.as_ref().filter(|_| index == 0) {
            // An image that has no metadata is not compared, and is still wanted.
            original.compare(bytes).ok();
        }
        let fix = "Free some space there, or choose another place with --output";
        let failed = |name: &Path, error| Error::io(format_args!("cannot write {}: {error}", name.display())).and(fix);
        let Some(paths) = &self.paths else {
            let gone = "the reader of stdout has gone, so the image is lost. Check that command";
            return print(bytes).map_err(|error| match error.kind() {
                io::ErrorKind::BrokenPipe => Error::io(gone),
                _ => failed("stdout".as_ref(), error),
            });
        };
        let path = save(&paths[index], bytes, self.overwrite).map_err(|error| failed(&paths[index], error))?;
        // The image is safe, so a reader of its name that has gone away does not end the batch.
        print(&[path.as_os_str().as_bytes(), b"\n"].concat()).ok();
        Ok(())
    }
}

fn print(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush())
}

fn default_name(model: &str, format: ImageFormat) -> String {
    let model = weights_stem(model);
    let model: String = model.chars().take(48).map(|c| if c.is_alphanumeric() { c } else { '-' }).collect();
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    format!("fluxcore-{model}-{seconds}.{}", format.extension())
}

/// Turns `name.ext` into `name-N.ext`.
fn suffixed(path: &Path, number: u32) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{number}"));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}

/// What is at a path now.
#[derive(PartialEq)]
enum FileState {
    Nothing,
    /// An empty file, as `mktemp` leaves.
    Placeholder,
    File,
    Folder,
    /// A pipe or a device, which must be written in place.
    Special,
}

fn file_state(path: &Path) -> io::Result<FileState> {
    Ok(match fs::metadata(path) {
        Ok(found) if found.is_dir() => FileState::Folder,
        Ok(found) if !found.is_file() => FileState::Special,
        Ok(found) if found.len() == 0 => FileState::Placeholder,
        Ok(_) => FileState::File,
        Err(error) if error.kind() == io::ErrorKind::NotFound => FileState::Nothing,
        Err(error) => return Err(error),
    })
}

fn check_writable(path: &Path, may_exist: bool) -> Result<()> {
    let refuse = |cause: String| Err(Error::request(format_args!("--output {}: {cause}", path.display())));
    let _writing = files::writing();
    let probe = match file_state(path) {
        Ok(FileState::Special) => Ok(()),
        Ok(FileState::Folder) => return refuse("is a folder. Choose another name".into()),
        Ok(FileState::File) if !may_exist => {
            return refuse("already exists. Choose another name, or pass --overwrite".into());
        }
        Ok(_) => temporary_beside(&resolved(path)).map(drop),
        Err(error) => Err(error),
    };
    probe.or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => refuse("its folder does not exist. Create it, or choose another".into()),
        kind => refuse(format!("cannot be written: {kind}. Choose another place")),
    })
}

/// Follows links, so that a link to a file stays a link when the file is replaced.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    files::temporary(folder, ".fluxcore-")
}

/// Returns the path used. If the name was taken during the render, neither image is lost: this one gets a number.
fn save(path: &Path, bytes: &[u8], overwrite: bool) -> io::Result<PathBuf> {
    let found = file_state(path)?;
    if found == FileState::Special {
        return fs::write(path, bytes).map(|()| path.to_owned());
    }
    let _writing = files::writing();
    let replace = overwrite || found == FileState::Placeholder;
    let target = if replace { resolved(path) } else { path.to_owned() };
    let mut file = temporary_beside(&target)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_data()?;
    if replace {
        if let Ok(replaced) = fs::metadata(&target) {
            file.as_file().set_permissions(replaced.permissions())?;
        }
        file.persist(target)?;
        return Ok(path.to_owned());
    }
    let (mut name, mut number) = (target, 0);
    loop {
        match file.persist_noclobber(&name) {
            Ok(_) => return Ok(name),
            Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => file = taken.file,
            Err(other) => return Err(other.error),
        }
        number += 1;
        name = suffixed(path, number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_taken_during_the_render_loses_neither_image() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.b.png");
        fs::write(&path, "earlier").unwrap();
        let used = save(&path, b"later", false).unwrap();
        assert_eq!(used, folder.path().join("a.b-1.png"));
        assert_eq!([fs::read(path).unwrap(), fs::read(used).unwrap()], [&b"earlier"[..], b"later"]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
