//! Kernels compiled at run time, and the cache that keeps them.

use std::fs;
use std::path::{Path, PathBuf};

use fluxcore::tensor::cuda::Target;

use crate::support::{Run, kernels};

const NO_NVRTC: &str = "/nonexistent";

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// One test, because filling the cache is slow.
#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn compiled_kernels_render_like_the_embedded_ones_and_are_cached_and_repaired() {
    let cache = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let on = |arch| Run::quick().on_gpu(arch).set("--device-text-encoders", "cpu").set("--cache-dir", cache.path());
    let jit = || on("sm_89").switch("--jit");

    let embedded = on("sm_89").set("--nvrtc", NO_NVRTC).render();
    assert!(files_under(cache.path()).is_empty(), "embedded kernels need no cache");

    kernels::cache_the_slow_modules(cache.path(), Target(89));
    jit().render().assert_same_pixels(&embedded);
    jit().set("--nvrtc", NO_NVRTC).render().assert_same_pixels(&embedded);
    on("sm_120").switch("--jit").set("--nvrtc", NO_NVRTC).assert_fails(&["sm_120", "NVRTC"]);

    let smallest = files_under(cache.path()).into_iter().min_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&smallest).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&smallest, bytes).unwrap();
    jit().set("--nvrtc", NO_NVRTC).assert_fails(&["NVRTC"]);
    jit().render().assert_same_pixels(&embedded);
    jit().set("--nvrtc", NO_NVRTC).render().assert_same_pixels(&embedded);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn with_an_empty_cache_and_no_nvrtc_the_error_gives_the_fix() {
    let run = Run::long().on_gpu("sm_89").switch("--jit").set("--nvrtc", NO_NVRTC);
    run.assert_fails(&[NO_NVRTC, "NVRTC", "pip install"]);
}
