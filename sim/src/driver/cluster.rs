//! The shape of a launch's clusters, and how many of them a card holds at once.

use super::module::{LaunchShape, Resources};
use super::{Context, Handle};
use crate::arch::{MAX_BLOCKS_PER_SM, MAX_CLUSTER_BLOCKS};
use crate::error::{Result, ensure};
use crate::exec::{LANES, MAX_WARPS};

impl Context {
    /// The cluster that the launch asks for or the kernel requires, checked against both. The block has been checked.
    pub(super) fn cluster_of(&self, function: Handle, shape: LaunchShape) -> Result<[u32; 3]> {
        let (declared, arch) = (self.declaration(function)?, self.device.arch);
        let Some(cluster) = shape.cluster.or(declared.required_cluster) else {
            ensure!(!declared.needs_cluster, InvalidClusterSize, "it must be launched with a cluster size");
            return Ok([1; 3]);
        };
        let size = cluster.into_iter().fold(1, u32::saturating_mul);
        let most =
            declared.max_cluster_size.unwrap_or(u32::MAX).min(if arch.sm >= 90 { MAX_CLUSTER_BLOCKS } else { 1 });
        let (grid, required) = (shape.grid, declared.required_cluster.unwrap_or(cluster));
        ensure!(cluster == required, InvalidClusterSize, "a cluster of {cluster:?} is not the required {required:?}");
        ensure!((1..=most).contains(&size), InvalidClusterSize, "a cluster of {cluster:?} is empty or exceeds {most}");
        let divides = grid.iter().zip(cluster).all(|(blocks, size)| blocks.is_multiple_of(size));
        ensure!(divides, InvalidClusterSize, "a cluster of {cluster:?} does not divide a grid of {grid:?}");
        let warps = size * shape.warps();
        ensure!(warps as usize <= MAX_WARPS, NotSupported, "a cluster of over {MAX_WARPS} warps is not implemented");
        Ok(cluster)
    }

    /// `cuOccupancyMaxActiveClusters`, for a card whose SMs can all be grouped at will.
    pub fn max_active_clusters(&self, function: Handle, shape: LaunchShape) -> Result<u32> {
        let (cluster, arch) = (self.check_shape(function, shape)?, self.device.arch);
        let Resources { resident_warps, static_shared_bytes, .. } = self.resources(function)?;
        let reserved = arch.reserved_shared();
        let by_memory = arch.shared_per_sm / (static_shared_bytes + shape.dynamic_shared_bytes + reserved).max(1);
        let by_warps = resident_warps.min(arch.threads_per_sm / LANES as u32) / shape.warps();
        let per_sm = by_memory.min(by_warps).min(MAX_BLOCKS_PER_SM);
        Ok(self.device.multiprocessors / cluster.iter().product::<u32>() * per_sm)
    }
}
