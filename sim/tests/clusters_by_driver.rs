//! Tensor maps and cluster launches, through the built library.
//!
//! The library reads its variables once for each process, so this file has a single test.

#[path = "../examples/ptx-case/card.rs"]
mod card;
#[path = "../examples/ptx-case/case.rs"]
mod case;

use std::path::Path;
use std::ptr::null_mut;

use case::{Verdict, run};
use cudarc::driver::sys::CUresult::CUDA_SUCCESS;
use cudarc::driver::sys::*;

#[test]
fn a_cudarc_client_encodes_maps_launches_a_cluster_and_asks_how_many_fit() {
    // SAFETY: the library has no initialisers. Cargo puts it on the path, and once loaded it answers as the driver.
    let _driver = unsafe { libloading::Library::new("libsimgpu.so") }.unwrap();
    // SAFETY: no other thread uses the environment.
    unsafe { std::env::set_var("SIMGPU_ARCH", "sm_90") };
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/corpus");
    for case in ["sm90_tma_halo", "sm90_wgmma_multicast"] {
        assert_eq!(run(&corpus.join(case), true).unwrap(), Verdict::Passed);
    }

    let source = c".version 8.8\n.target sm_90\n.address_size 64\n.visible .entry idle() { ret; }";
    let (mut context, mut module, mut function, mut count) = (null_mut(), null_mut(), null_mut(), 0);
    // SAFETY: every driver call gets what CUDA's documentation asks for.
    unsafe {
        assert_eq!(cuDevicePrimaryCtxRetain(&mut context, 0), CUDA_SUCCESS);
        assert_eq!(cuCtxSetCurrent(context), CUDA_SUCCESS);
        assert_eq!(cuModuleLoadData(&mut module, source.as_ptr().cast()), CUDA_SUCCESS);
        assert_eq!(cuModuleGetFunction(&mut function, module, c"idle".as_ptr()), CUDA_SUCCESS);
        let (mut config, mut attribute): (CUlaunchConfig, CUlaunchAttribute) = std::mem::zeroed();
        attribute.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        let size = &mut attribute.value.clusterDim;
        [size.x, size.y, size.z] = [1, 4, 1];
        [config.gridDimX, config.gridDimY, config.gridDimZ] = [1, 4, 1];
        [config.blockDimX, config.blockDimY, config.blockDimZ] = [512, 1, 1];
        (config.attrs, config.numAttrs) = (&mut attribute, 1);
        assert_eq!(cuOccupancyMaxActiveClusters(&mut count, function, &config), CUDA_SUCCESS);
    }
    // 132 SMs of 2048 threads.
    assert_eq!(count, 132 / 4 * 4);
}
