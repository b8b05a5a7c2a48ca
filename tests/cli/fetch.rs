//! Fetching NVRTC on a host that has a card and no compiler. Stand-ins for pip and curl take the network's place.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fluxcore::tensor::cuda::Target;

use crate::support::{Run, kernels};

const FAIL: &str = "exit 1";
/// Installs the NVRTC that the tests were given where `--target` says, as the wheel lays it out.
const PIP: &str = r#"
    [ ! -e pip.py ] || exit 1 # Python would run this in place of pip
    [ "$3" = install ] || exit 0
    while [ "$1" != --target ]; do shift; done
    mkdir -p "$2/nvidia/cuda_nvrtc/lib"
    find -L "$REAL_NVRTC" -name 'libnvrtc*.so*' -exec ln -s {} "$2/nvidia/cuda_nvrtc/lib" \;
    ln -s "$(find -L "$REAL_NVRTC" -name 'libnvrtc.so.*' | head -n 1)" "$2/nvidia/cuda_nvrtc/lib/libnvrtc.so.12" 2>&- || true"#;
const CURL_WITH_WRONG_BYTES: &str = r#"while [ "$1" != --output ]; do shift; done; echo "not an archive" > "$2""#;

fn with_tools(run: Run, python: &str, curl: &str) -> Run {
    let tools = [("bin/python3", python), ("bin/curl", curl)]
        .map(|(name, body)| run.input(name, format!("#!/bin/sh\n{body}\n")));
    for tool in &tools {
        fs::set_permissions(tool, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}", tools[0].parent().unwrap().display(), std::env::var("PATH").unwrap());
    let nvrtc = fs::canonicalize(std::env::var_os("FLUXCORE_NVRTC").unwrap()).unwrap();
    let nvrtc = if nvrtc.is_dir() { &nvrtc } else { nvrtc.parent().unwrap() };
    run.on_gpu("sm_89").switch("--jit").env("FLUXCORE_NVRTC", "").env("REAL_NVRTC", nvrtc).env("PATH", path)
}

fn demo() -> Run {
    Run::demo("a red circle")
}

/// A host with a CUDA toolkit never fetches, and there these tests check that instead.
fn host_has_a_toolkit() -> bool {
    // SAFETY: NVRTC's initialisers have no preconditions.
    let on_path =
        ["", ".12", ".13"].iter().any(|end| unsafe { libloading::Library::new(format!("libnvrtc.so{end}")) }.is_ok());
    let named = ["CUDA_HOME", "CUDA_PATH"].iter().any(|name| std::env::var_os(name).is_some());
    on_path || named || ["/usr/local/cuda", "/opt/cuda"].iter().any(|folder| Path::new(folder).exists())
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_card_with_no_compiler_fetches_one_once_and_renders() {
    let run = with_tools(demo(), PIP, FAIL);
    fs::write(run.work("pip.py"), "").unwrap();
    kernels::cache_the_slow_modules(&run.home().join(".cache/fluxcore"), Target(89));
    let first = run.run();
    assert_eq!(first.stderr.contains("fetching NVRTC 12.9"), !host_has_a_toolkit(), "{first}");
    run.take_picture(&first).assert_same_pixels(&demo().on_gpu("sm_89").render());
    assert!(!run.run().succeeded().stderr.contains("NVRTC"));
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_failed_tampered_or_forbidden_fetch_gives_the_fix_and_leaves_nothing() {
    for run in [
        with_tools(demo(), FAIL, FAIL),
        with_tools(demo(), FAIL, CURL_WITH_WRONG_BYTES),
        with_tools(demo(), PIP, FAIL).switch("--offline"),
    ] {
        let cache = run.home().join(".cache/fluxcore");
        if host_has_a_toolkit() {
            assert!(!run.run().stderr.contains("fetching"));
        } else {
            run.assert_fails(&["NVRTC", "pip install --target", cache.to_str().unwrap()]);
            assert_eq!(cache.read_dir().map_or(0, Iterator::count), 0);
        }
    }
}
