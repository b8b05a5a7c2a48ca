//! A render on the simulated GPU, with the launches that it took.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{Golden, Outcome, Picture, Run};

/// A line of the simulator's report.
#[derive(Debug, Deserialize)]
pub struct Launch {
    pub kernel: String,
    pub arch: String,
    pub graph: bool,
    mma: u64,
    wgmma: u64,
    tcgen05_mma: u64,
    main_loop_bank_conflicts: u64,
    vram_peak_bytes: u64,
}

pub struct Render {
    pub picture: Picture,
    pub outcome: Outcome,
    pub launches: Vec<Launch>,
}

impl Render {
    pub fn new(run: Run) -> Self {
        let report = run.input("report.jsonl", "");
        let run = run.env("SIMGPU_REPORT", &report);
        let (picture, outcome) = run.render_with_outcome();
        let lines = std::fs::read_to_string(report).unwrap();
        Self { picture, outcome, launches: lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect() }
    }

    #[track_caller]
    pub fn assert_peak_is_that_of(&self, plan: &serde_json::Value) {
        assert_eq!(self.launches.last().unwrap().vram_peak_bytes, plan["peak_bytes"], "{}", self.outcome);
    }

    pub fn mma(&self) -> u64 {
        self.launches.iter().map(|launch| launch.mma + launch.wgmma + launch.tcgen05_mma).sum()
    }

    pub fn ran(&self, prefix: &str) -> bool {
        self.launches.iter().any(|launch| launch.kernel.starts_with(prefix))
    }

    /// Whether such a kernel issued a card's own MMAs.
    pub fn ran_natively(&self, prefix: &str) -> bool {
        self.launches.iter().any(|launch| launch.kernel.starts_with(prefix) && launch.wgmma + launch.tcgen05_mma > 0)
    }

    #[track_caller]
    pub fn assert_good(&self, golden: Golden, arch: &str) {
        golden.assert_matches(&self.picture);
        assert!(self.mma() > 0, "the tensor cores did nothing");
        assert!(self.launches.iter().all(|launch| launch.arch == arch));
        let conflicted = self.launches.iter().filter(|launch| launch.main_loop_bank_conflicts > 0);
        let kernels: BTreeSet<_> = conflicted.map(|launch| &launch.kernel).collect();
        assert!(kernels.is_empty(), "bank conflicts in the main loops of {kernels:?}");
    }
}
