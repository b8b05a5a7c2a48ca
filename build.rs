//! Embeds the kernels' sources, and their cubins for each target where a compiler is at hand.
//!
//! With no compiler the build still succeeds, and the binary compiles on first use. docs/building.md lists the
//! variables read here.

#[path = "src/tensor/cuda/nvrtc.rs"]
mod nvrtc;
#[path = "src/tensor/cuda/target.rs"]
mod target;

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

use nvrtc::{Compiled, Nvrtc};
use target::{Arch, Release, Target};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

struct SourceFile {
    name: String,
    path: PathBuf,
    text: String,
}

enum Compiler {
    Nvcc(PathBuf),
    Nvrtc(Nvrtc),
}

fn main() {
    if let Err(error) = run() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn run() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (modules, headers) = (sources("kernels", "cu")?, sources("kernels/include", "cuh")?);

    let mut table = String::new();
    for (constant, files) in [("MODULES", &modules), ("HEADERS", &headers)] {
        let entries: Vec<_> = files.iter().map(|f| format!("({:?}, include_str!({:?}))", f.name, f.path)).collect();
        writeln!(table, "const {constant}: &[Source] = &[{}];", entries.join(", "))?;
    }
    let mut entries = Vec::new();
    let targets = wanted_targets()?;
    if !targets.is_empty()
        && let Some(compiler) = Compiler::find()?
    {
        entries = compile_all(&compiler, &targets, &modules, &headers, &out)?;
    }
    writeln!(table, "static EMBEDDED: &[Embedded] = &[{}];", entries.join(", "))?;
    Ok(fs::write(out.join("kernels.rs"), table)?)
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn sources(folder: &str, extension: &str) -> Result<Vec<SourceFile>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = std::path::absolute(entry?.path())?;
        if path.extension().is_some_and(|found| found == extension) {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            files.push(SourceFile { name, text: fs::read_to_string(&path)?, path });
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

fn wanted_targets() -> Result<Vec<Target>> {
    let known = |name: &str| {
        (Target::ALL.into_iter().find(|target| target.to_string() == name.trim())).ok_or_else(|| {
            format!("FLUXCORE_EMBED: unknown target {name:?}; use a list like sm_86,sm_120, or none").into()
        })
    };
    match variable("FLUXCORE_EMBED").as_deref() {
        None => Ok(Target::ALL.to_vec()),
        Some("none") => Ok(Vec::new()),
        Some(list) => list.split(',').map(known).collect(),
    }
}

/// Writes each module's compressed cubin for each target that has it to `out`, and returns their entries in the table.
fn compile_all(
    compiler: &Compiler,
    targets: &[Target],
    modules: &[SourceFile],
    headers: &[SourceFile],
    out: &Path,
) -> Result<Vec<String>> {
    let (mut jobs, identity) = (Vec::new(), compiler.identity()?);
    for &target in targets {
        match compiler.check(target) {
            Ok(()) => {
                jobs.extend(modules.iter().filter_map(|module| Some((module, target, target.arch(&module.name)?))))
            }
            Err(cause) => {
                println!("cargo::warning=the kernels for {target} are not embedded: the CUDA compiler's {cause}")
            }
        }
    }
    let jobs = Mutex::new(jobs);
    let next = || jobs.lock().ok()?.pop();
    let work = || -> Result<Vec<String>> {
        let embed = |(module, target, arch): (&SourceFile, Target, Arch)| {
            let [path, log, inputs] =
                ["cubin", "log", "inputs"].map(|kind| out.join(format!("{}.{target}.{kind}", module.name)));
            // A module is compiled again only if what goes into it has changed. The gates reuse these files too.
            let wanted = format!("{identity}\n{}\n{}", arch.flags().join(" "), with_includes(module, headers));
            if fs::read_to_string(&inputs).ok().as_ref() != Some(&wanted) {
                fs::write(&inputs, "")?;
                let compiled = compiler.compile(module, headers, arch, &path)?;
                fs::write(&path, miniz_oxide::deflate::compress_to_vec(&compiled.cubin, 6))?;
                fs::write(&log, compiled.log)?;
                fs::write(&inputs, wanted)?;
            }
            let log = fs::read_to_string(log)?;
            Ok(format!(
                "Embedded {{ module: {:?}, target: {target:?}, deflated: include_bytes!({path:?}), log: {log:?} }}",
                module.name
            ))
        };
        std::iter::from_fn(next).map(embed).collect()
    };
    let mut entries = Vec::new();
    thread::scope(|scope| -> Result<()> {
        let workers: Vec<_> = (0..env::var("NUM_JOBS")?.parse()?).map(|_: usize| scope.spawn(work)).collect();
        for worker in workers {
            entries.extend(worker.join().map_err(|_| "a kernel compilation panicked")??);
        }
        Ok(())
    })?;
    entries.sort();
    Ok(entries)
}

/// The text of a file, and then that of each header that it includes, however often.
fn with_includes(file: &SourceFile, headers: &[SourceFile]) -> String {
    let included = headers.iter().filter(|header| file.text.contains(&format!("#include \"{}\"", header.name)));
    included.fold(file.text.clone(), |text, header| text + &with_includes(header, headers))
}

impl Compiler {
    /// A compiler that the user names must work. One that is merely looked for may be absent, or too old.
    fn find() -> Result<Option<Self>> {
        if let Some(path) = variable("FLUXCORE_NVCC") {
            return Ok(Some(Self::Nvcc(path.into())));
        }
        if let Some(path) = variable("FLUXCORE_NVRTC") {
            let nvrtc = Nvrtc::at(path.as_ref()).map_err(|error| format!("FLUXCORE_NVRTC: {error}"))?;
            return Ok(Some(Self::Nvrtc(nvrtc)));
        }
        let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).chain(["/usr/local/cuda".into()]);
        let nvccs = toolkits.map(|folder| Path::new(&folder).join("bin/nvcc")).chain(["nvcc".into()]).map(Self::Nvcc);
        // NVRTC comes first because, unlike nvcc, it does not depend on a host compiler that it approves of.
        Ok(Nvrtc::installed().map(Self::Nvrtc).chain(nvccs).find(|found| found.check(Target(89)).is_ok()))
    }

    fn identity(&self) -> Result<String> {
        match self {
            Self::Nvrtc(nvrtc) => Ok(nvrtc.version().map(|(major, minor)| format!("NVRTC {major}.{minor}"))?),
            Self::Nvcc(nvcc) => run_nvcc(Command::new(nvcc).arg("--version")),
        }
    }

    /// Why it cannot compile the kernels for `target`, if it cannot.
    fn check(&self, target: Target) -> Result<()> {
        match self {
            Self::Nvrtc(nvrtc) => Ok(nvrtc.check(target)?),
            Self::Nvcc(nvcc) => {
                let (major, minor) = nvcc_release(&self.identity()?).ok_or("version cannot be read")?;
                target.check_compiler((major, minor))?;
                let listing = run_nvcc(Command::new(nvcc).arg("--list-gpu-code"))?;
                let known = listing.lines().any(|line| line.trim() == target.to_string());
                Ok(known.then_some(()).ok_or(format!("version {major}.{minor} does not know {target}"))?)
            }
        }
    }

    fn compile(&self, module: &SourceFile, headers: &[SourceFile], arch: Arch, scratch: &Path) -> Result<Compiled> {
        match self {
            Self::Nvrtc(nvrtc) => {
                let headers: Vec<_> = headers.iter().map(|header| (&*header.name, &*header.text)).collect();
                Ok(nvrtc.compile((&module.name, &module.text), &headers, arch)?)
            }
            Self::Nvcc(nvcc) => {
                let mut command = Command::new(nvcc);
                command.args(arch.flags()).args(["-cubin", "-Ikernels/include", "-o"]).arg(scratch).arg(&module.path);
                let log = run_nvcc(&mut command)?;
                Ok(Compiled { cubin: fs::read(scratch)?, log })
            }
        }
    }
}

/// From "Cuda compilation tools, release 12.9, V12.9.86".
fn nvcc_release(banner: &str) -> Option<Release> {
    let (major, minor) = banner.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Returns all that it printed.
fn run_nvcc(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if !output.status.success() {
        return Err(format!("{command:?} failed; FLUXCORE_EMBED=none builds without it:\n{text}").into());
    }
    Ok(text)
}
