//! Where a module's machine code comes from: this binary, the disk cache, or NVRTC.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use sha2::{Digest, Sha256};

use super::CompilerOptions;
use super::nvrtc::{Nvrtc, Source};
use super::target::{Arch, Target};
use crate::{Error, Result, files};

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
    /// The driver's major version of CUDA. It loads no code from a later one.
    driver: i32,
    options: &'a CompilerOptions,
    nvrtc: OnceLock<Result<Nvrtc>>,
}

impl<'a> Jit<'a> {
    pub fn new(target: Target, driver: i32, options: &'a CompilerOptions) -> Self {
        Self { target, driver, options, nvrtc: OnceLock::new() }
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
            && let Err(error) = files::replace(&file, &[&compiled.cubin, &Sha256::digest(&compiled.cubin)])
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
        let usable = |nvrtc| self.usable(nvrtc);
        let installed =
            || self.first_usable(home.iter().filter_map(|home| Nvrtc::at(home).ok()).chain(Nvrtc::installed()));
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

    fn usable(&self, nvrtc: Nvrtc) -> Result<Nvrtc, String> {
        let (major, minor) = nvrtc.version()?;
        if major > self.driver {
            return Err(format!("version {major}.{minor} is too new for a driver of CUDA {}", self.driver));
        }
        nvrtc.check(self.target).map(|()| nvrtc)
    }

    fn first_usable(&self, candidates: impl Iterator<Item = Nvrtc>) -> Result<Nvrtc, String> {
        let mut obstacle = "none is installed".to_owned();
        for nvrtc in candidates {
            match self.usable(nvrtc) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(cause) => obstacle = cause,
            }
        }
        Err(obstacle)
    }
}

/// Runs the script that the tests and release builds also use. What it has to say goes straight to stderr.
fn fetch(folder: &Path) -> Result<Nvrtc, String> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", include_str!("../../../scripts/fetch-nvrtc"), "fetch-nvrtc"]).arg(folder);
    // A child would inherit a blocked SIGINT, and go on downloading after Ctrl-C.
    // SAFETY: the function is async-signal-safe, and all zeros is the empty set.
    unsafe {
        shell.pre_exec(|| Ok(_ = libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut())))
    };
    match shell.stdin(Stdio::null()).stdout(Stdio::null()).status() {
        Ok(status) if status.success() => Nvrtc::at(folder),
        _ => Err("none that will do is installed, and fetching one failed".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::cuda::target::Release;

    /// A library that says it is this version of NVRTC, and that it knows sm_89 and sm_90.
    fn stand_in(folder: &Path, (major, minor): Release) -> Nvrtc {
        let [source, library] = ["c", "so"].map(|kind| folder.join(format!("{major}.{minor}.{kind}")));
        let text = format!(
            "int nvrtcVersion(int* major, int* minor) {{ *major = {major}; *minor = {minor}; return 0; }}
            int nvrtcGetNumSupportedArchs(int* count) {{ *count = 2; return 0; }}
            int nvrtcGetSupportedArchs(int* list) {{ list[0] = 89; list[1] = 90; return 0; }}"
        );
        fs::write(&source, text).unwrap();
        assert!(
            Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status().unwrap().success()
        );
        Nvrtc::at(&library).unwrap()
    }

    fn choice(card: u32, driver: i32, installed: &[Release]) -> Result<Release, String> {
        let (folder, options) = (tempfile::tempdir().unwrap(), CompilerOptions::default());
        let candidates = installed.iter().map(|&release| stand_in(folder.path(), release));
        Jit::new(Target(card), driver, &options).first_usable(candidates)?.version()
    }

    #[test]
    fn a_compiler_that_lists_the_card_but_is_too_old_for_its_kernels_is_passed_over() {
        assert_eq!(choice(89, 12, &[(12, 2), (12, 4)]), Ok((12, 4)));
        assert_eq!(choice(90, 12, &[(12, 0), (12, 4)]), Ok((12, 4)));
        assert_eq!(choice(89, 12, &[(11, 8)]), Err("version 11.8 is older than 12.4".into()));
        assert_eq!(choice(120, 12, &[(12, 8)]), Err("version 12.8 does not know sm_120".into()));
    }

    #[test]
    fn a_compiler_of_a_later_major_version_than_the_driver_is_passed_over() {
        assert_eq!(choice(89, 12, &[(13, 0), (12, 9)]), Ok((12, 9)));
        assert_eq!(choice(89, 13, &[(13, 5), (12, 9)]), Ok((13, 5)));
        assert_eq!(choice(89, 12, &[(13, 0)]), Err("version 13.0 is too new for a driver of CUDA 12".into()));
    }
}
