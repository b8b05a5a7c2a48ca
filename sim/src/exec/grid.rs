//! Runs a grid, sharing its clusters among the host's cores.
//!
//! The outcome does not depend on how they are shared: counters are sums, the fault reported is that of the lowest
//! cluster, and a kernel that could observe the order of its atomics runs on one core.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::cluster::Cluster;
use super::presets::coordinates;
use super::{Counters, Defect, GlobalMemory, LANES, Program};
use crate::error::{Error, Result, ensure};
use crate::ptx::Module;

static CORES: LazyLock<u64> = LazyLock::new(|| thread::available_parallelism().map_or(1, |cores| cores.get() as u64));

/// What a kernel may rely on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rules {
    /// Only what the PTX ISA promises.
    #[default]
    Isa,
    /// Also that ptxas makes an instruction wait for the registers of a `tcgen05.ld`, as Triton's code does.
    Ptxas,
}

/// A launch that the driver has checked against the device's limits.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub name: &'a str,
    pub module: &'a Module,
    pub program: &'a Program,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// In blocks. It divides the grid.
    pub cluster: [u32; 3],
    pub dynamic_shared_bytes: u32,
    /// What each thread starts with, if that is known.
    pub registers: Option<u32>,
    pub rules: Rules,
    /// Whether tensor cores sum as the card's do.
    pub truncates: bool,
    pub parameters: &'a [u8],
    pub constants: &'a [u8],
    pub memory: &'a GlobalMemory,
    /// Whether to count sectors and bank conflicts, which takes time.
    pub count_traffic: bool,
    pub defect: Option<Defect>,
}

impl Launch<'_> {
    pub fn shared_bytes(&self) -> u32 {
        self.program.static_shared_bytes + self.dynamic_shared_bytes
    }

    pub(super) fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }

    /// In each block.
    pub(super) fn warps(&self) -> usize {
        self.threads().div_ceil(LANES)
    }

    pub(super) fn cluster_size(&self) -> usize {
        self.cluster.iter().product::<u32>() as usize
    }

    /// The grid, counted in clusters.
    pub(super) fn clusters(&self) -> [u32; 3] {
        std::array::from_fn(|axis| self.grid[axis] / self.cluster[axis])
    }

    pub(super) fn cluster_count(&self) -> u64 {
        self.clusters().iter().map(|&size| u64::from(size)).product()
    }

    pub fn run(&self) -> Result<Counters> {
        self.run_clusters(self.cluster_count(), |index| index)
    }

    /// Runs so many clusters. `pick` gives the place of each in the grid.
    pub(super) fn run_clusters(&self, clusters: u64, pick: impl Fn(u64) -> u64 + Sync) -> Result<Counters> {
        ensure!(self.defect != Some(Defect::Trap), LaunchFailed, "kernel {}: SIMGPU_BREAK made it trap", self.name);
        let workers = if self.program.order_matters { 1 } else { clusters.min(*CORES) };
        let next = AtomicU64::new(0);
        let work = || -> std::result::Result<Counters, (u64, Error)> {
            let mut cluster = Cluster::new(self);
            loop {
                let index = next.fetch_add(1, Relaxed);
                if index >= clusters {
                    return Ok(cluster.counters);
                }
                if let Err(error) = cluster.run(coordinates(pick(index), self.clusters())) {
                    // Every lower cluster has already been taken, and will finish.
                    next.store(clusters, Relaxed);
                    return Err((index, error));
                }
            }
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let others: Vec<_> = (1..workers).map(|_| scope.spawn(work)).collect();
            let joined = others.into_iter().map(|other| other.join().unwrap_or_else(|e| std::panic::resume_unwind(e)));
            [work()].into_iter().chain(joined).collect()
        });

        let faults = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        if let Some((_, error)) = faults.min_by_key(|(index, _)| index) {
            return Err(error.clone());
        }
        let mut total = Counters::default();
        outcomes.iter().flatten().for_each(|counters| total.add(counters));
        Ok(total)
    }
}
