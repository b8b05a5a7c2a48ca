"""The kernels of the cases for TMA, wgmma and tcgen05. Gluon lets them name an instruction and derives its layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@gluon.jit
def new_mbarrier(PAIRED: gl.constexpr) -> gl.shared_memory_descriptor:
    barrier = mbarrier.allocate_mbarrier(two_ctas=PAIRED)
    mbarrier.init(barrier, count=1)
    return barrier


@gluon.jit
def fetch(
    tensor: tma.tensor_descriptor, corner: gl.tuple, landed: gl.shared_memory_descriptor, MULTICAST: gl.constexpr
) -> gl.shared_memory_descriptor:
    tile = gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout)
    mbarrier.expect(landed, tensor.nbytes_per_cta)
    tma.async_load(tensor, corner, landed, tile, multicast=MULTICAST)
    mbarrier.wait(landed, phase=0, deps=[tile])
    mbarrier.invalidate(landed)
    return tile


@gluon.jit
def deliver(tensor: tma.tensor_descriptor, values: gl.tensor) -> None:
    tile = gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout, values.to(tensor.dtype))
    hopper.fence_async_shared()
    tma.async_store(tensor, [0, 0], tile)
    tma.store_wait(0)


@gluon.jit
def halo(image: tma.tensor_descriptor, OUT: gl.tensor, top: gl.tensor, left: gl.tensor) -> None:
    """Reads the swizzled box with ordinary loads, so that a wrong swizzle cannot cancel out."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    pixels: gl.constexpr = image.block_shape[0] * image.block_shape[1]
    channels: gl.constexpr = image.block_shape[2]
    box = fetch(image, [top, left, 0], new_mbarrier(False), False).reshape([pixels, channels])
    pixel = gl.arange(0, pixels, gl.SliceLayout(1, layout))[:, None]
    gl.store(OUT + pixel * channels + gl.arange(0, channels, gl.SliceLayout(0, layout))[None, :], box.load(layout))


@gluon.jit
def wgmma(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    B_NK: gl.constexpr,
    A_HELD: gl.constexpr,
    SUMS: gl.constexpr,
) -> None:
    """In a cluster the blocks split the rows, and receive B by multicast."""
    depth: gl.constexpr = 256 // a.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, out.block_shape[1], depth], out.layout.cga_layout
    )
    a_landed, b_landed = new_mbarrier(False), new_mbarrier(False)
    left, right = fetch(a, [0, 0], a_landed, False), fetch(b, [0, 0], b_landed, gl.num_ctas() > 1)
    if A_HELD:
        left = left.load(gl.DotOperandLayout(0, layout, depth // 8))
    if B_NK:
        right = right.permute([1, 0])
    deliver(out, hopper.warpgroup_mma(left, right, gl.zeros(out.block_shape, SUMS, layout)))


@gluon.jit
def tcgen05(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    B_NK: gl.constexpr,
    A_HELD: gl.constexpr,
    SUMS: gl.constexpr,
    READ: gl.constexpr,
) -> None:
    """In a cluster the blocks are a pair, and split both A and B."""
    paired: gl.constexpr = gl.num_ctas() > 1
    a_landed, b_landed, done = new_mbarrier(paired), new_mbarrier(paired), new_mbarrier(False)
    left, right = fetch(a, [0, 0], a_landed, False), fetch(b, [0, 0], b_landed, False)
    if A_HELD:
        held = blackwell.allocate_tensor_memory(a.dtype, a.block_shape, blackwell.TensorMemoryLayout(a.block_shape, 1))
        held.store(left.load(held.get_reg_layout()))
        left = held
    if B_NK:
        right = right.permute([1, 0])
    rows: gl.constexpr = out.block_shape[0] // gl.num_ctas()
    layout: gl.constexpr = blackwell.TensorMemoryLayout([rows, out.block_shape[1]], 1, out.layout.cga_layout, paired)
    sums = blackwell.allocate_tensor_memory(SUMS, out.block_shape, layout)
    blackwell.tcgen05_mma(left, right, sums, use_acc=False, mbarriers=[done])
    mbarrier.wait(done, phase=0, deps=[right])
    mbarrier.invalidate(done)
    deliver(out, sums.load(sums.get_reg_layout(instr_variant=READ)))


@gluon.jit
def copy_scales(tiles: gl.shared_memory_descriptor, SPLIT: gl.constexpr) -> blackwell.tensor_memory_descriptor:
    """Each 512 bytes are cuBLAS's tile of four scales for each of 128 lines."""
    down: gl.constexpr = tiles.shape[0]
    along: gl.constexpr = tiles.shape[1]
    scales = tiles.reshape([down, along, 32, 4, 4]).permute([0, 3, 2, 1, 4]).reshape([128 * down, 4 * along])
    held = blackwell.allocate_tensor_memory(scales.dtype, scales.shape, blackwell.TensorMemoryScalesLayout(SPLIT))
    blackwell.tcgen05_copy(scales, held)
    return held


@gluon.jit
def tcgen05_fp4(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_scales: tma.tensor_descriptor,
    b_scales: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
) -> None:
    """In a cluster the blocks are a pair, and split everything but the scales of B."""
    paired: gl.constexpr = gl.num_ctas() > 1
    a_landed, b_landed, done = new_mbarrier(paired), new_mbarrier(paired), new_mbarrier(False)
    a_scales_landed, b_scales_landed = new_mbarrier(paired), new_mbarrier(paired)
    left, right = fetch(a, [0, 0], a_landed, False), fetch(b, [0, 0], b_landed, False)
    a_tiles = fetch(a_scales, [0, 0, 0, 0], a_scales_landed, False)
    b_tiles = fetch(b_scales, [0, 0, 0, 0], b_scales_landed, False)
    layout: gl.constexpr = blackwell.TensorMemoryLayout([128, out.block_shape[1]], 1, out.layout.cga_layout, paired)
    sums = blackwell.allocate_tensor_memory(gl.float32, out.block_shape, layout)
    of_a = copy_scales(a_tiles, out.layout.cga_layout)
    of_b = copy_scales(b_tiles, [[0, 0]] if paired else [])
    right = right.permute([1, 0])
    blackwell.tcgen05_mma_scaled(left, right, sums, of_a, of_b, "e2m1", "e2m1", use_acc=False, mbarriers=[done])
    mbarrier.wait(done, phase=0, deps=[left, right, a_tiles, b_tiles])
    mbarrier.invalidate(done)
    deliver(out, sums.load(sums.get_reg_layout()))
