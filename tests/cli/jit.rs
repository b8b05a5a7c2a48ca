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
fn compiled_kernels_render_like_the_embedded_ones_and_are_cached_for_each_compiler_and_repaired() {
    let cache = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let on = |arch| Run::quick().on_gpu(arch).set("--device-text-encoders", "cpu").set("--cache-dir", cache.path());
    let jit = || on("sm_89").switch("--jit");
    let compiles = |run: Run| {
        let (picture, outcome) = run.render_with_outcome();
        (picture, outcome.stderr.contains("compiling kernels"))
    };

    let embedded = on("sm_89").set("--nvrtc", NO_NVRTC).render();
    assert!(files_under(cache.path()).is_empty(), "embedded kernels need no cache");
    let assert_compiles = |run: Run, expected: bool| {
        let (picture, has_compiled) = compiles(run);
        assert_eq!(has_compiled, expected);
        picture.assert_same_pixels(&embedded);
    };

    kernels::cache_the_slow_modules(cache.path(), Target(89));
    assert_compiles(jit(), true);
    assert_compiles(jit(), false);
    assert_compiles(jit().env("FLUXCORE_NVRTC", ""), false);
    // The cache must not stand in for a compiler that is named.
    jit().set("--nvrtc", NO_NVRTC).assert_fails(&["sm_89", NO_NVRTC]);

    let smallest = files_under(cache.path()).into_iter().min_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&smallest).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&smallest, bytes).unwrap();
    assert_compiles(jit(), true);
    assert_compiles(jit(), false);

    kernels::cache_the_slow_modules_as(cache.path(), Target(89), Target(120).compiler());
    let newer = Path::new(&std::env::var_os("FLUXCORE_NVRTC").unwrap()).join("nvidia/cu13");
    assert_compiles(jit().set("--nvrtc", newer), true);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn with_an_empty_cache_and_no_nvrtc_the_error_gives_the_fix() {
    let run = Run::long().on_gpu("sm_89").switch("--jit").set("--nvrtc", NO_NVRTC);
    run.assert_fails(&[NO_NVRTC, "NVRTC", "pip install"]);
}
