//! What the card refuses: memory that it lacks, launches past its limits and code for another architecture.

use simgpu::Code::{self, InvalidImage, InvalidPtx, InvalidValue, LaunchOutOfResources, NoBinaryForGpu, OutOfMemory};
use simgpu::{Arch, Context, Device, LaunchShape};

use crate::rig::*;

const MIB: usize = 1 << 20;

fn card_with(vram: u64) -> simgpu::Result<Context> {
    Context::new(Device { vram, ..Device::typical(Arch::named("sm_89").unwrap()) })
}

/// An ELF file with the sections that a cubin of one kernel `k` would have.
fn cubin(ptx: Option<&str>, registers: u8) -> Vec<u8> {
    let names = b"k\0.strtab\0.symtab\0.nv.info\0.nv_debug_ptx_txt\0";
    let text = ptx.map(|ptx| ptx.replace('\n', "\0"));
    let info = [3, 0x1b, 0xff, 0, 4, 0x2f, 8, 0, 0, 0, 0, 0, registers, 0, 0, 0];
    let sections = [(2u64, &names[..]), (10, &[0; 24]), (18, &info)];
    let (mut file, mut table) = (b"\x7fELF".to_vec(), Vec::new());
    file.resize(64, 0);
    for (name, contents) in sections.into_iter().chain(text.as_ref().map(|text| (27, text.as_bytes()))) {
        table.push([name, 0, 0, file.len() as u64, contents.len() as u64, 0, 0, 0]);
        file.extend(contents);
    }
    let table_offset = file.len() as u64;
    file[0x28..0x30].copy_from_slice(&table_offset.to_le_bytes());
    file[0x3c] = table.len() as u8;
    file.extend(bytemuck::cast_slice(&table));
    file
}

#[test]
fn the_context_costs_500_mb_and_allocations_round_up_to_2_mib() {
    assert_fails(card_with(499_999_999), OutOfMemory, "a context takes");
    let total = 500_000_000 + 7 * MIB as u64;
    let mut gpu = card_with(total).unwrap();
    let first = gpu.allocate(2 * MIB + 1).unwrap();
    gpu.allocate(1).unwrap();
    assert_eq!(gpu.memory_info(), (MIB as u64, total));
    assert_fails(gpu.allocate(1), OutOfMemory, "VRAM is exhausted");
    gpu.free(first).unwrap();
    assert!(gpu.allocate(4 * MIB).is_ok());
    assert_fails(gpu.free(first), InvalidValue, "not the start of a live allocation");
}

#[test]
fn an_allocation_far_larger_than_the_host_works_past_4_gib() {
    let mut gpu = card_with(200_000_000_000).unwrap();
    let huge = gpu.allocate(150_000_000_000).unwrap();
    let function = load(&mut gpu, &kernel("sm_89", "st.global.u32 [%out+0x100000000], %t;")).unwrap();
    launch(&mut gpu, function, shape(1, 4), [0, huge], NULL).unwrap();
    assert_eq!(read(&mut gpu, huge + (1 << 32), 4, NULL), Ok(vec![0, 1, 2, 3]));
    assert_fails(read(&mut gpu, huge, 4, NULL), Code::LaunchFailed, "unwritten at offset 0");
}

#[test]
fn a_launch_past_the_dimension_limits_is_refused_and_harms_nothing() {
    let mut gpu = card("sm_89");
    let function = load(&mut gpu, &kernel("sm_89", "")).unwrap();
    for (grid, block) in [([0, 1, 1], [1; 3]), ([1, 65536, 1], [1; 3]), ([1; 3], [1, 1, 65]), ([1; 3], [33, 32, 1])] {
        let shape = LaunchShape { grid, block, cluster: None, dynamic_shared_bytes: 0 };
        assert_fails(launch(&mut gpu, function, shape, [0; 2], NULL), InvalidValue, "exceeds");
    }
    launch(&mut gpu, function, shape(1, 1024), [0; 2], NULL).unwrap();
    assert_eq!(gpu.synchronize(), Ok(()));
}

#[test]
fn launch_bounds_are_enforced() {
    let with = |directive: &str, threads| {
        let mut gpu = card("sm_89");
        let function = load(&mut gpu, &kernel("sm_89", "").replacen("k_out)", &format!("k_out) {directive}"), 1))?;
        launch(&mut gpu, function, shape(1, threads), [0; 2], NULL)
    };
    assert_eq!(with(".maxntid 64, 2, 1 .minnctapersm 2", 128), Ok(()));
    assert_fails(with(".maxntid 64, 2, 1", 129), InvalidValue, "limit of 128");
    assert_fails(with(".reqntid 64", 32), InvalidValue, "not the required");
}

#[test]
fn shared_memory_past_48_kib_needs_permission_and_ends_at_the_cards_limit() {
    for (arch, limit_kib) in [("sm_86", 99), ("sm_90", 227), ("sm_120", 99)] {
        let mut gpu = card(arch);
        let function = load(&mut gpu, &kernel("sm_86", "")).unwrap();
        let with = |dynamic_shared_bytes| LaunchShape { dynamic_shared_bytes, ..shape(1, 32) };
        // The skeleton has 4 KiB of its own.
        let (default, most) = (44 << 10, (limit_kib - 4) << 10);
        launch(&mut gpu, function, with(default), [0; 2], NULL).unwrap();
        assert_fails(launch(&mut gpu, function, with(default + 1), [0; 2], NULL), InvalidValue, "MAX_DYNAMIC_SHARED");
        assert_fails(gpu.allow_dynamic_shared(function, most + 1), InvalidValue, arch);
        gpu.allow_dynamic_shared(function, most).unwrap();
        launch(&mut gpu, function, with(most), [0; 2], NULL).unwrap();
    }
}

#[test]
fn a_block_must_fit_the_register_file() {
    let mut gpu = card("sm_89");
    let module = gpu.load_module(&cubin(Some(&kernel("sm_89", "")), 128)).unwrap();
    let function = gpu.function(module, "k").unwrap();
    launch(&mut gpu, function, shape(1, 512), [0; 2], NULL).unwrap();
    assert_fails(launch(&mut gpu, function, shape(1, 513), [0; 2], NULL), LaunchOutOfResources, "128 registers");
}

#[test]
fn a_cubin_loads_only_within_its_own_generation() {
    let load = |target, arch| card(arch).load_module(&cubin(Some(&kernel(target, "")), 32));
    for (target, arch) in [("sm_86", "sm_86"), ("sm_86", "sm_89"), ("sm_90a", "sm_90"), ("sm_120a", "sm_120")] {
        assert!(load(target, arch).is_ok(), "{target} on {arch}");
    }
    for (target, arch) in [("sm_89", "sm_86"), ("sm_86", "sm_80"), ("sm_89", "sm_90"), ("sm_100a", "sm_120")] {
        assert_fails(load(target, arch), NoBinaryForGpu, target);
    }
    assert_fails(card("sm_100").load_module(kernel("sm_90a", "").as_bytes()), InvalidPtx, "sm_90a");
}

#[test]
fn a_cubin_with_a_suffix_loads_on_its_own_card_and_no_other() {
    for target in ["sm_90a", "sm_100a", "sm_100f", "sm_120a", "sm_120f"] {
        for arch in ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"] {
            let ptx = kernel(target, "");
            let [machine_code, text] =
                [&cubin(Some(&ptx), 32), ptx.as_bytes()].map(|image| card(arch).load_module(image).map(drop));
            if target.starts_with(arch) {
                assert_eq!((machine_code, text), (Ok(()), Ok(())), "{target}");
            } else {
                assert_fails(machine_code, NoBinaryForGpu, target);
                assert_fails(text, InvalidPtx, target);
            }
        }
    }
}

#[test]
fn a_cubin_without_ptx_is_refused_with_the_remedy() {
    assert_fails(card("sm_89").load_module(&cubin(None, 32)), InvalidImage, "-lineinfo");
    assert_fails(card("sm_89").load_module(&cubin(None, 32)[..100]), InvalidImage, "not a whole ELF file");
}
