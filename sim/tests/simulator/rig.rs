//! A card and a kernel skeleton, so that a test is only the PTX that matters to it.

use simgpu::{Arch, Code, Context, Device, Handle, LaunchShape, Result};

pub const NULL: Handle = Handle::NULL_STREAM;

/// Wraps `body` in a kernel `k(in, out)` with 4 KiB of shared memory at `%smem`.
///
/// `%t` is the thread's index. `%in`, `%out` and `%own` address word `%t` of the two buffers and of shared memory.
pub fn kernel(target: &str, body: &str) -> String {
    format!(
        ".version 8.8
        .target {target}
        .address_size 64
        .visible .entry k(.param .u64 k_in, .param .u64 k_out)
        {{
            .shared .align 128 .b8 tile[4096];
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>, %t, %smem, %own; .reg .b64 %d<4>, %in, %out;
            mov.u32 %t, %tid.x;
            ld.param.u64 %in, [k_in]; mad.wide.u32 %in, %t, 4, %in;
            ld.param.u64 %out, [k_out]; mad.wide.u32 %out, %t, 4, %out;
            mov.u32 %smem, tile; mad.lo.u32 %own, %t, 4, %smem;
            {body}
            ret;
        }}"
    )
}

pub fn card(arch: &str) -> Context {
    Context::new(Device::typical(Arch::named(arch).unwrap())).unwrap()
}

pub fn shape(blocks: u32, threads: u32) -> LaunchShape {
    LaunchShape { grid: [blocks, 1, 1], block: [threads, 1, 1], cluster: None, dynamic_shared_bytes: 0 }
}

pub fn load(gpu: &mut Context, ptx: &str) -> Result<Handle> {
    let module = gpu.load_module(ptx.as_bytes())?;
    gpu.function(module, "k")
}

pub fn launch(gpu: &mut Context, function: Handle, shape: LaunchShape, buffers: [u64; 2], stream: Handle) -> Result {
    gpu.launch(function, shape, &[&buffers[0].to_le_bytes(), &buffers[1].to_le_bytes()], stream)
}

pub fn buffer_of(gpu: &mut Context, words: &[u32]) -> u64 {
    let address = gpu.allocate(4 * words.len()).unwrap();
    gpu.upload(address, bytemuck::cast_slice(words), NULL).unwrap();
    gpu.synchronize().unwrap();
    address
}

pub fn read(gpu: &mut Context, address: u64, count: usize, stream: Handle) -> Result<Vec<u32>> {
    let mut words = vec![0; count];
    gpu.download(bytemuck::cast_slice_mut(&mut words), address, stream).map(|()| words)
}

/// Runs `body` on `gpu` with an input of the 1024 words 100, 101, ... and returns each thread's `%r0`.
pub fn run_on(gpu: &mut Context, target: &str, shape: LaunchShape, body: &str) -> Result<Vec<u32>> {
    let function = load(gpu, &kernel(target, &format!("{body}\nst.global.u32 [%out], %r0;")))?;
    let threads = shape.block[0] as usize;
    let buffers = [buffer_of(gpu, &Vec::from_iter(100..1124)), buffer_of(gpu, &vec![0; threads])];
    launch(gpu, function, shape, buffers, NULL)?;
    read(gpu, buffers[1], threads, NULL)
}

/// [`run_on`] one block of a fresh `sm_89`.
pub fn run(threads: u32, body: &str) -> Result<Vec<u32>> {
    run_on(&mut card("sm_89"), "sm_89", shape(1, threads), body)
}

pub fn each(threads: u32, value: impl Fn(u32) -> u32) -> Result<Vec<u32>> {
    Ok((0..threads).map(value).collect())
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, code: Code, phrase: &str) {
    let Err(error) = outcome else { panic!("expected {code:?} with `{phrase}`, but it succeeded") };
    assert!(error.code == code && error.message.contains(phrase), "expected {code:?} with `{phrase}`, got {error}");
}
