//! The GPU architectures that kernels are compiled for, and how. `build.rs` shares this file, and the gates read it.

use std::fmt;

use Arch::{Portable, Specific};

/// The modules that are not simply compiled for each of [`Target::ALL`], and what they are compiled for.
const RESTRICTED: &[(&str, &[Arch])] = &[
    ("attention_sm90.cu", &[Specific(90)]),
    ("attention_sm100.cu", &[Specific(100)]),
    ("ceiling_native.cu", &[Specific(90), Specific(100)]),
    ("gemm_fp8.cu", &[Portable(89), Specific(120)]),
    ("gemm_sm90.cu", &[Specific(90)]),
    ("gemm_sm100.cu", &[Specific(100)]),
    ("quantise_fp8.cu", &[Portable(89), Portable(90), Portable(100), Portable(120)]),
];

/// Orin and Thor, which run no machine code but their own.
const TEGRA: [u32; 2] = [87, 101];

/// The major and minor version of a CUDA compiler.
pub type Release = (i32, i32);

/// A kind of card, by its compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target(pub u32);

/// What a cubin is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// Such as `sm_120`. It also runs on later minor versions of its major one.
    Portable(u32),
    /// Such as `sm_120a`, with instructions that only this very version has.
    Specific(u32),
}

impl Target {
    pub const ALL: [Self; 5] = [Self(86), Self(89), Self(90), Self(100), Self(120)];

    /// Which build of a module such a card runs, if any.
    pub fn arch(self, module: &str) -> Option<Arch> {
        let everywhere = Self::ALL.map(|target| Portable(target.0));
        let arches = RESTRICTED.iter().find(|(name, _)| *name == module).map_or(&everywhere[..], |(_, arches)| arches);
        arches.iter().copied().rfind(|&arch| self.runs(arch))
    }

    pub fn runs(self, arch: Arch) -> bool {
        match arch {
            Portable(version) if !TEGRA.contains(&self.0) => version / 10 == self.0 / 10 && version <= self.0,
            Portable(version) | Specific(version) => version == self.0,
        }
    }

    /// Why a compiler cannot make this target's kernels, even if it lists the target.
    ///
    /// The FP8 MMA of sm_89 came with 12.4, and 12.0 can crash.
    pub fn check_compiler(self, (major, minor): Release) -> Result<(), String> {
        let oldest = match self.0 {
            ..89 => (12, 1),
            89..100 => (12, 4),
            _ => (12, 8),
        };
        match (major, minor) >= oldest {
            true => Ok(()),
            false => Err(format!("version {major}.{minor} is older than {}.{}", oldest.0, oldest.1)),
        }
    }
}

impl Arch {
    /// Compiler flags, spelt so that both nvcc and NVRTC take them.
    ///
    /// Line information leaves the machine code as it is. It lets profilers show source, and it keeps the PTX in the
    /// cubin, where the simulated GPU finds it.
    pub fn flags(self) -> Vec<String> {
        vec![format!("-arch={self}"), "-std=c++17".into(), "-lineinfo".into(), "--ptxas-options=-v".into()]
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Portable(self.0).fmt(f)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Portable(version) => write!(f, "sm_{version}"),
            Specific(version) => write!(f, "sm_{version}a"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_minor_version_runs_portable_modules_unless_it_is_a_tegra_but_not_specific_ones() {
        let arches = |module| [80, 86, 87, 89, 101, 103, 120, 121].map(|card| Target(card).arch(module));
        let names = |module| arches(module).map(|arch| arch.map_or("-".into(), |arch| arch.to_string())).join(" ");
        assert_eq!(names("gemm.cu"), "- sm_86 - sm_89 - sm_100 sm_120 sm_120");
        assert_eq!(names("gemm_fp8.cu"), "- - - sm_89 - - sm_120a -");
        assert_eq!(names("gemm_sm100.cu"), "- - - - - - - -");
    }
}
