//! One `fluxcore` command line, with a working directory and a home of its own.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use image::DynamicImage;
use tempfile::TempDir;

use super::{Outcome, Picture, drawing};
use crate::tiny;

/// Variables that would let the developer's own settings and folders into a test.
const FOREIGN_PREFIXES: [&str; 9] =
    ["SLURM_", "JOB_COMPLETION_", "FLUXCORE_", "MOLD_", "SIMGPU_", "XDG_", "HF_", "HUGGING", "SSL_CERT_"];

pub struct Run {
    sandbox: TempDir,
    subcommand: &'static [&'static str],
    model: Option<OsString>,
    words: Vec<String>,
    /// A switch has no values.
    flags: BTreeMap<&'static str, Vec<OsString>>,
    variables: BTreeMap<&'static str, OsString>,
    stdin: Vec<u8>,
    deadline: Duration,
    prelude: Option<String>,
}

impl Run {
    /// A very small render of the klein-4b folder on the CPU, into `out.png`.
    pub fn quick() -> Self {
        let sandbox = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for folder in ["work", "home", "input"] {
            fs::create_dir(sandbox.path().join(folder)).unwrap();
        }
        let (flags, variables, stdin) = Default::default();
        Self {
            sandbox,
            subcommand: &["run"],
            model: None,
            words: Vec::new(),
            flags,
            variables,
            stdin,
            deadline: Duration::from_secs(600),
            prelude: None,
        }
        .model(tiny::path("klein-4b"))
        .words(&["a red fox"])
        .set("--device", "cpu")
        .set("--width", "48")
        .set("--height", "32")
        .set("--steps", "1")
        .set("--seed", "7")
        .set("--output", "out.png")
    }

    /// Many minutes of work with a short deadline, so that only what stops before the work can pass.
    pub fn long() -> Self {
        let run = Self::quick().set("--width", "1328").set("--height", "1328").set("--steps", "100");
        Self { deadline: Duration::from_secs(30), ..run }
    }

    /// The built-in model with its own defaults, on the CPU.
    pub fn demo(prompt: &str) -> Self {
        Self::quick().model("demo").words(&[prompt]).unset("--width").unset("--height").unset("--steps")
    }

    /// A subcommand with no arguments yet.
    pub fn of(subcommand: &'static [&'static str]) -> Self {
        Self { subcommand, flags: BTreeMap::new(), ..Self::quick().no_model().words(&[]) }
    }

    /// The plan for the same request.
    pub fn plan(self) -> serde_json::Value {
        Self { subcommand: &["plan"], ..self.words(&[]).unset("--output") }.json()
    }

    pub fn model(mut self, model: impl AsRef<OsStr>) -> Self {
        self.model = Some(model.as_ref().into());
        self
    }

    pub fn no_model(self) -> Self {
        Self { model: None, ..self }
    }

    /// A tag, looked up in the tiny models directory.
    pub fn tag(self, tag: &str) -> Self {
        self.model(tag).set("--models-dir", tiny::path("models"))
    }

    /// The arguments that follow the model.
    pub fn words(self, words: &[&str]) -> Self {
        Self { words: words.iter().map(|&word| word.into()).collect(), ..self }
    }

    /// Gives a flag a value, in place of any that it had.
    pub fn set(mut self, flag: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.flags.insert(flag, vec![value.as_ref().into()]);
        self
    }

    /// Gives a flag once more.
    pub fn also(mut self, flag: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.flags.entry(flag).or_default().push(value.as_ref().into());
        self
    }

    pub fn switch(mut self, flag: &'static str) -> Self {
        self.flags.insert(flag, Vec::new());
        self
    }

    pub fn unset(mut self, flag: &str) -> Self {
        self.flags.remove(flag);
        self
    }

    pub fn env(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name, value.as_ref().into());
        self
    }

    pub fn stdin(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { stdin: bytes.into(), ..self }
    }

    pub fn within(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Has a shell run this first, to set a limit or move a stream.
    pub fn after(self, shell: &str) -> Self {
        Self { prelude: Some(shell.into()), ..self }
    }

    /// Runs on a simulated card, such as `sm_89`.
    pub fn on_gpu(self, arch: &str) -> Self {
        self.set("--device", "cuda").env("SIMGPU_ARCH", arch)
    }

    /// Empty libraries stop the loader's search, so this hides a real driver as well as the simulated one.
    pub fn without_driver(self) -> Self {
        self.input("lib/libcuda.so", "");
        let library = self.input("lib/libcuda.so.1", "");
        self.env("LD_LIBRARY_PATH", library.parent().unwrap())
    }

    /// A path in the working directory, which starts empty.
    pub fn work(&self, name: &str) -> PathBuf {
        self.sandbox.path().join("work").join(name)
    }

    pub fn home(&self) -> PathBuf {
        self.sandbox.path().join("home")
    }

    /// Writes a file outside the working directory.
    pub fn input(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.sandbox.path().join("input").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Writes a file, and passes it to a flag.
    pub fn file(self, flag: &'static str, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        let path = self.input(name, bytes);
        self.set(flag, path)
    }

    /// Writes a PNG, and gives the flag once more for it.
    pub fn picture(self, flag: &'static str, name: &str, picture: impl Into<DynamicImage>) -> Self {
        let path = self.input(name, drawing::png(picture));
        self.also(flag, path)
    }

    /// A copy of a folder of the tiny checkpoints, which the test may damage.
    pub fn copy_of(&self, folder: &str) -> PathBuf {
        for entry in fs::read_dir(tiny::path(folder)).unwrap().map(Result::unwrap) {
            let name = format!("{folder}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                self.copy_of(&name);
            } else {
                self.input(&name, fs::read(entry.path()).unwrap());
            }
        }
        self.sandbox.path().join("input").join(folder)
    }

    /// The names in the working directory, hidden ones too, in order.
    pub fn written(&self) -> Vec<String> {
        let entries = fs::read_dir(self.work("")).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn run(&self) -> Outcome {
        self.start().finish()
    }

    /// Runs a command that must write one picture, and takes that picture out of the working directory.
    pub fn render(&self) -> Picture {
        self.take_picture(&self.run())
    }

    pub fn render_with_outcome(&self) -> (Picture, Outcome) {
        let outcome = self.run();
        (self.take_picture(&outcome), outcome)
    }

    /// What the command prints with `--json`.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_slice(&self.switch("--json").run().succeeded().stdout).unwrap()
    }

    #[track_caller]
    pub fn take_picture(&self, outcome: &Outcome) -> Picture {
        let [path] = &outcome.succeeded().paths()[..] else { panic!("expected one path on stdout\n{outcome}") };
        let picture = Picture::open(&self.work(path));
        fs::remove_file(self.work(path)).unwrap();
        picture
    }

    /// Asserts that the request is refused with these words, and that nothing is left behind.
    #[track_caller]
    pub fn assert_refused(&self, words: &[&str]) {
        self.assert_error(2, words);
    }

    #[track_caller]
    pub fn assert_fails(&self, words: &[&str]) {
        self.assert_error(1, words);
    }

    #[track_caller]
    fn assert_error(&self, code: i32, words: &[&str]) {
        let before = self.written();
        let outcome = self.run();
        outcome.assert_error(code, words);
        assert_eq!(self.written(), before, "a file was left behind\n{outcome}");
    }

    pub fn start(&self) -> Running<'_> {
        let program = env!("CARGO_BIN_EXE_fluxcore");
        let mut command = Command::new(if self.prelude.is_some() { "sh" } else { program });
        if let Some(prelude) = &self.prelude {
            command.args(["-ec", &format!("{prelude}; exec \"$0\" \"$@\""), program]);
        }
        command.args(self.subcommand).args(&self.model).args(&self.words);
        for (flag, values) in &self.flags {
            command.arg(flag).args(values.first());
            command.args(values.iter().skip(1).flat_map(|value| [flag.as_ref(), value.as_os_str()]));
        }
        for (name, _) in std::env::vars_os() {
            let foreign = FOREIGN_PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix));
            if foreign && name != "FLUXCORE_NVRTC" || name.to_string_lossy().to_lowercase().ends_with("_proxy") {
                command.env_remove(name);
            }
        }
        // Only a test that has a hub of its own turns downloads on.
        command.env("HF_HUB_OFFLINE", "1");
        // Each has a home of its own, so each would repeat the check.
        command.env("FLUXCORE_SELF_CHECK", "0").env("FLUXCORE_NATIVE_KERNELS", "1").env("FLUXCORE_EFFORT", "quick");
        command.env("HOME", self.home()).envs(&self.variables).current_dir(self.work(""));

        // Files, unlike pipes, never fill up and can be read while the command runs.
        let streams = tempfile::tempdir_in(self.sandbox.path()).unwrap();
        let [stdin, stdout, stderr] = ["stdin", "stdout", "stderr"].map(|name| streams.path().join(name));
        fs::write(&stdin, &self.stdin).unwrap();
        command.stdin(File::open(stdin).unwrap());
        command.stdout(File::create(stdout).unwrap()).stderr(File::create(stderr).unwrap());
        Running { run: self, child: command.spawn().unwrap(), streams, started: Instant::now() }
    }
}

/// A command that has started. Dropping it kills the process.
pub struct Running<'a> {
    run: &'a Run,
    child: Child,
    streams: TempDir,
    started: Instant,
}

impl Running<'_> {
    /// Waits until the output so far meets a condition, or the command ends.
    pub fn wait_for(&mut self, condition: impl Fn(&Outcome) -> bool) -> Outcome {
        let Run { variables, model, words, flags, deadline, .. } = self.run;
        loop {
            let status = self.child.try_wait().unwrap();
            let read = |name| fs::read(self.streams.path().join(name)).unwrap();
            let outcome = Outcome {
                request: format!("{variables:?} {model:?} {words:?} {flags:?}"),
                status,
                stdout: read("stdout"),
                stderr: String::from_utf8_lossy(&read("stderr")).into_owned(),
            };
            if status.is_some() || condition(&outcome) {
                return outcome;
            }
            assert!(self.started.elapsed() < *deadline, "still running after {deadline:?}\n{outcome}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn press_ctrl_c(&self) {
        self.signal("INT");
    }

    pub fn signal(&self, name: &str) {
        let kill = Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap();
        assert!(kill.success());
    }

    pub fn finish(mut self) -> Outcome {
        self.wait_for(|_| false)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        // Neither matters if the process has already ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
