//! Where a module's machine code comes from: this binary, the disk cache, or NVRTC.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use sha2::{Digest, Sha256};

use super::CompilerOptions;
use super::nvrtc::{Nvrtc, Source};
use super::target::{Arch, Target};
use crate::{Error, Result, io};

/// A module that `build.rs` compiled.
pub struct Embedded {
    pub module: &'static str,
    pub target: Target,
    deflated: &'static [u8],
    /// What the compiler printed, including ptxas's count of registers and spills.
    pub log: &'static str,
}

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

/// The source of each module.
pub fn modules() -> &'static [Source<'static>] {
    MODULES
}

/// The cubins inside this binary.
pub fn embedded() -> &'static [Embedded] {
    EMBEDDED
}

impl Embedded {
    pub fn cubin(&self) -> Vec<u8> {
        miniz_oxide::inflate::decompress_to_vec(self.deflated).expect("build.rs wrote a valid stream")
    }
}

/// The name covers all that we give the compiler, so an upgrade never picks up stale code.
pub fn cache_file(cache_dir: &Path, module: Source, target: Target, arch: Arch) -> PathBuf {
    let mut hash = Sha256::new();
    hash.update(arch.flags().join(" "));
    for (name, text) in HEADERS.iter().chain([&module]) {
        hash.update([name, "\0", text, "\0"].concat());
    }
    let key = format!("{:x}", hash.finalize());
    cache_dir.join("kernels").join(format!("{}-{target}-{}.cubin", module.0, &key[..24]))
}

/// Compiles modules on first use and keeps the results on disk.
pub(super) struct Jit<'a> {
    target: Target,
    options: &'a CompilerOptions,
    nvrtc: OnceLock<Result<Nvrtc>>,
}

impl<'a> Jit<'a> {
    pub fn new(target: Target, options: &'a CompilerOptions) -> Self {
        Self { target, options, nvrtc: OnceLock::new() }
    }

    /// The cached cubin, if it is whole. A file is the cubin followed by its SHA-256.
    pub fn cached(&self, module: Source, arch: Arch) -> Option<Vec<u8>> {
        let mut cubin = fs::read(self.cache_file(module, arch)?).ok()?;
        let digest = cubin.split_off(cubin.len().checked_sub(Sha256::output_size())?);
        (Sha256::digest(&cubin)[..] == digest).then_some(cubin)
    }

    pub fn compile(&self, module: Source, arch: Arch) -> Result<Vec<u8>> {
        let nvrtc = self.nvrtc.get_or_init(|| self.load_nvrtc()).as_ref().map_err(Error::clone)?;
        let compiled = nvrtc.compile(module, HEADERS, arch).map_err(Error::device)?;
        log::debug!("{}", compiled.log);
        if let Some(file) = self.cache_file(module, arch)
            && let Err(error) = io::replace(&file, &[&compiled.cubin, &Sha256::digest(&compiled.cubin)])
        {
            log::warn!("cannot cache kernels in {}: {error}; choose another folder with --cache-dir", file.display());
        }
        Ok(compiled.cubin)
    }

    fn cache_file(&self, module: Source, arch: Arch) -> Option<PathBuf> {
        Some(cache_file(self.options.cache_dir.as_ref()?, module, self.target, arch))
    }

    fn load_nvrtc(&self) -> Result<Nvrtc> {
        let home = self.options.cache_dir.as_ref().map(|folder| folder.join("nvrtc"));
        let usable = |nvrtc: Nvrtc| match nvrtc.supports(self.target)? {
            true => Ok(nvrtc),
            false => Err("the one installed is too old".to_owned()),
        };
        let installed = || {
            let found = home.as_deref().and_then(|home| Nvrtc::at(home).ok()).or_else(Nvrtc::find);
            found.ok_or_else(|| "none is installed".to_owned()).and_then(usable)
        };
        let found = match (&self.options.nvrtc, &home) {
            (Some(path), _) => Nvrtc::at(path).and_then(usable),
            (None, Some(home)) if self.options.fetch => installed().or_else(|_| fetch(home).and_then(usable)),
            (None, _) => installed(),
        };
        let nvrtc = found.map_err(|cause| {
            let (folder, flag) = match (&home, &self.options.nvrtc) {
                (Some(home), None) => (home.display().to_string(), ""),
                _ => ("DIR".to_owned(), ", then pass --nvrtc DIR"),
            };
            Error::device(format!(
                "the kernels for {} must be compiled with NVRTC, but {cause}. \
                 Run `pip install --target {folder} nvidia-cuda-nvrtc-cu12==12.9.86`{flag}",
                self.target
            ))
        })?;
        log::info!("compiling kernels for {}; later runs take them from the cache", self.target);
        Ok(nvrtc)
    }
}

/// Runs the script that the tests and release builds also use. What it has to say goes straight to stderr.
fn fetch(folder: &Path) -> Result<Nvrtc, String> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", include_str!("../../../scripts/fetch-nvrtc"), "fetch-nvrtc"]).arg(folder);
    match shell.stdin(Stdio::null()).stdout(Stdio::null()).status() {
        Ok(status) if status.success() => Nvrtc::at(folder),
        _ => Err("none is installed, and fetching it failed".to_owned()),
    }
}
