//! Downloading what is missing. Every check that can refuse a pull runs before its first byte.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use super::{StandIns, Store, Variants, mold, receipt};
use crate::flux::models::catalogue::{File, Tag};
use crate::io::hub::{Client, Content, Partial, RemoteFile, Report};
use crate::{ByteSize, Download, Error, ErrorKind, Result};

impl Store<'_> {
    /// Returns the files that make a tag whole, installed or not, less those of the parts that the user has a copy of.
    pub fn files_to_pull(&self, tag: Tag, variants: &Variants) -> Result<Vec<&'static File>> {
        let StandIns { paths, guessed, .. } = self.stand_ins(tag, variants, &BTreeMap::new())?;
        let components = self.components(tag, variants)?.into_iter();
        let lacking = components.filter(|(part, _)| !paths.contains_key(part) || guessed.contains(part));
        Ok(lacking.flat_map(|(_, component)| &component.files).collect())
    }

    /// Downloads those of `files` that are not found, into the models folder.
    pub fn pull(&self, files: &[&File], progress: impl FnMut(Download) -> ControlFlow<()>) -> Result<()> {
        self.fetch_missing(files, progress)?;
        let mut seen = BTreeSet::new();
        files.iter().filter(|file| seen.insert(&file.path)).for_each(|file| self.warn_unless_pinned(file));
        Ok(())
    }

    /// A file that another program fetched is known by its size alone, since to hash it would take minutes.
    fn warn_unless_pinned(&self, file: &File) {
        let Some(path) = self.find(file) else { return };
        let hashes = receipt::sha256(&self.options.models_dir, file).zip(file.sha256.as_ref());
        let difference = match (hashes, path.metadata().ok().map(|found| found.len()).zip(file.bytes)) {
            (Some((found, pinned)), _) if found != *pinned => format!("its SHA-256 is {found}, not {pinned}"),
            (_, Some((found, pinned))) if found != pinned => format!("it has {found} bytes, not {pinned}"),
            _ => return,
        };
        let hint = format!("If {} has replaced it, pictures may differ", file.repo);
        log::warn!("{} is not the file that the catalogue pins: {difference}. {hint}", path.display());
    }

    fn fetch_missing(&self, files: &[&File], mut progress: impl FnMut(Download) -> ControlFlow<()>) -> Result<()> {
        let missing = self.missing(files)?;
        let Some(first) = missing.first() else { return Ok(()) };
        if self.options.hub.offline {
            let fix = "Run `fluxcore pull` for its model without --offline or HF_HUB_OFFLINE, or check --models-dir";
            let error = Error::file(&self.target(first), "no such file, and downloads are turned off").and(fix);
            let role = Tag::all().flat_map(Tag::components).find(|(_, component)| component.files.contains(first));
            let Some((part, _)) = role else { return Err(error) };
            return Err(error.and(format_args!("`fluxcore run` also takes another file with {}", part.flag())));
        }
        let report: Report = &mut |event| {
            let cancelled = || Error::new(ErrorKind::Cancelled, "the download was cancelled");
            progress(event).continue_value().ok_or_else(cancelled)
        };

        let client = Client::new(&self.options.hub)?;
        let plan = missing.iter().map(|&file| Ok((file, client.head(remote(file), report)?)));
        let plan = plan.collect::<Result<Vec<_>>>()?;
        let bytes = self.check_disk_space(&plan)?;
        let has_all_sizes = plan.iter().all(|(file, reported)| reported.bytes.or(file.bytes).is_some());
        report(Download::Planned { files: plan.len(), bytes, has_all_sizes })?;
        plan.iter().try_for_each(|(file, reported)| self.fetch(&client, file, reported, report))
    }

    /// Returns the missing files, each path once. Where two repositories have a file, an ungated one is preferred.
    fn missing<'f>(&self, files: &[&'f File]) -> Result<Vec<&'f File>> {
        let mut missing: Vec<&File> = Vec::new();
        for &file in files {
            match missing.iter_mut().find(|known| known.path == file.path) {
                Some(known) if known.gated => *known = file,
                None if self.is_missing(file)? => missing.push(file),
                _ => {}
            }
        }
        Ok(missing)
    }

    /// Returns whether a file is missing. It fails if something else has the name, since that is not ours to replace.
    fn is_missing(&self, file: &File) -> Result<bool> {
        let target = self.target(file);
        // In this order, a file that another process finishes in between is found.
        let (is_taken, is_found) = (target.symlink_metadata().is_ok(), self.find(file).is_some());
        if is_found || !is_taken {
            return Ok(!is_found);
        }
        let unfinished = "mold has not finished pulling it. Let `mold pull` finish";
        let fault = match mold::marker(&self.options.models_dir, file) {
            _ if !target.exists() => "is a link to a file that does not exist. Repair it or remove it".into(),
            Some(marker) if target.is_file() => format!("{unfinished}, or remove this file and {}", marker.display()),
            _ => return Err(self.damage(file).unwrap_or(Error::file(&target, "is not a regular file. Move it away"))),
        };
        Err(Error::file(&target, fault))
    }

    /// Checks the free space, and returns the bytes to fetch, as far as sizes are known. Links and mounts may put the
    /// files on several disks.
    fn check_disk_space(&self, plan: &[(&File, Content)]) -> Result<u64> {
        let (mut disks, mut total) = (BTreeMap::new(), 0u64);
        for (file, reported) in plan {
            let target = self.target(file);
            let folder = target.ancestors().skip(1).find(|folder| folder.is_dir()).unwrap_or(".".as_ref());
            let device = folder.metadata().map(|metadata| metadata.dev()).ok();
            // Free space is read first, so that what another process adds meanwhile is not counted twice.
            let (_, _, needed) = disks.entry(device).or_insert_with(|| (folder.to_owned(), free_bytes(folder), 0u64));
            let here = Partial::size_for(&target).or_else(|| Some(target.metadata().ok()?.len()));
            let remaining = reported.bytes.or(file.bytes).map_or(0, |size| size.saturating_sub(here.unwrap_or(0)));
            (*needed, total) = (needed.saturating_add(remaining), total.saturating_add(remaining));
        }
        for (folder, free, needed) in disks.into_values() {
            if let Some(free) = free.filter(|&free| free < needed) {
                let (folder, needed, free) = (folder.display(), ByteSize(needed), ByteSize(free));
                let cause =
                    format!("not enough disk space in {folder}: the download needs {needed}, and {free} is free");
                return Err(Error::io(cause).and("Free some, or name another disk with --models-dir"));
            }
        }
        Ok(total)
    }

    fn fetch(&self, client: &Client, file: &File, reported: &Content, report: Report) -> Result<()> {
        let path = &self.target(file);
        let mut partial = Partial::claim(path, report)?;
        // Another fluxcore may have finished it before the lock was ours, and another program at any time.
        if !self.is_missing(file)? {
            return partial.discard();
        }
        let started = Instant::now();
        client.download(remote(file), reported, &mut partial, report)?;
        let metadata = partial.sync()?;
        if !self.is_missing(file)? {
            return partial.discard();
        }
        // The receipt comes first, so that no crash leaves a file that `rm` would take for another program's.
        receipt::write(&self.options.models_dir, file, partial.sha256(), &metadata)?;
        partial.commit()?;
        report(Download::Finished { path, bytes: metadata.len(), elapsed: started.elapsed() })
    }
}

fn remote(file: &File) -> RemoteFile<'_> {
    RemoteFile { repo: &file.repo, name: &file.name, bytes: file.bytes, sha256: file.sha256.as_deref() }
}

/// Returns `None` if the file system does not report its free space. Some remote ones claim a size of zero.
fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}
