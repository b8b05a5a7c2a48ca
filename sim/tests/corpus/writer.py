"""Compiles a kernel, and writes it with its launch and its buffers as a case."""

import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon import GluonASTSource
from triton.experimental.gluon import language as gl

HERE = Path(__file__).resolve().parent
FILL = 0xCD
EXACT = (0, 0)
DTYPES: dict[str, Any] = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
    "u32": np.uint32,
    "u64": np.uint64,
}
TRITON_TYPES = {
    "f32": "fp32",
    "f16": "fp16",
    "bf16": "bf16",
    "e4m3": "fp8e4nv",
    "e5m2": "fp8e5",
    "s8": "i8",
    "u8": "u8",
    "s32": "i32",
}

# Triton's codes for the element types that CUtensorMapDataType numbers differently.
TENSOR_MAP_TYPES = {8: 10, 9: 8, 10: 9}


@dataclass
class Buffer:
    """An input, or with a tolerance of (atol, rtol) an output and its expected contents."""

    name: str
    dtype: str
    values: Any
    tolerance: tuple[float, float] | None = None
    fill: int = FILL

    def write(self, folder: Path) -> dict[str, Any]:
        data = np.ascontiguousarray(np.asarray(self.values).astype(DTYPES[self.dtype]))
        file = self.name + (".expected.bin" if self.tolerance else ".bin")
        (folder / file).write_bytes(data.tobytes())
        entry = {"name": self.name, "dtype": self.dtype, "shape": data.shape, "bytes": data.nbytes}
        if self.tolerance is None:
            return {**entry, "input": file}
        return {**entry, "fill": self.fill, "expected": file, "atol": self.tolerance[0], "rtol": self.tolerance[1]}


@dataclass
class Tensor:
    """A buffer behind a tensor map, with the widest swizzle that fits. `split` shares the `box` out in a cluster."""

    buffer: Buffer
    box: list[int]
    split: list[list[int]] = field(default_factory=list)
    swizzled: bool = True

    @property
    def element_bytes(self) -> int:
        return int(np.dtype(DTYPES[self.buffer.dtype]).itemsize)

    def signature(self) -> str:
        swizzle = min(128, self.box[-1] * self.element_bytes) if self.swizzled else 0
        layout = gl.NVMMASharedLayout(swizzle, 8 * self.element_bytes, len(self.box), cga_layout=self.split)
        return f"tensordesc<{TRITON_TYPES[self.buffer.dtype]}{self.box},{layout!r}>"

    def parameters(self, chosen: dict[str, Any]) -> list[dict[str, Any]]:
        """The map, with the box and swizzle that the compiler has `chosen`, and then its sizes and strides again."""
        sizes = list(np.shape(self.buffer.values))
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        tensor_map = {
            "type": "tensormap",
            "buffer": self.buffer.name,
            "data_type": TENSOR_MAP_TYPES.get(chosen["elem_type"], chosen["elem_type"]),
            "rank": len(sizes),
            "global_dim": sizes[::-1],
            "global_strides": [stride * self.element_bytes for stride in strides[-2::-1]],
            "box_dim": chosen["block_size"][::-1],
            "element_strides": [1] * len(sizes),
            "interleave": 0,
            "swizzle": chosen["swizzle"],
            "l2_promotion": 2,
            "oob_fill": 0,
        }
        return [tensor_map, *map(parameter, sizes), *({"type": "u64", "value": stride} for stride in strides)]


Argument = Buffer | Tensor | int | float


@dataclass
class Kernel:
    ptx: str
    producer: str
    entry: str
    block: list[int]
    shared_bytes: int = 0
    unused_pointers: tuple[str, ...] = ()
    cluster_size: int = 1
    tensor_maps: tuple[dict[str, Any], ...] = ()


def tool(name: str) -> Path:
    return Path(os.environ["CUDA_HOME"]) / "bin" / name


def parameter(argument: Buffer | float) -> dict[str, Any]:
    if isinstance(argument, Buffer):
        return {"type": "ptr", "buffer": argument.name}
    if isinstance(argument, float):
        return {"type": "f32", "value": float(np.float32(argument))}
    return {"type": "u32", "value": argument % 2**32}


def write_case(folder: Path, kernel: Kernel, grid: list[int], arguments: list[Argument], about: str) -> None:
    ptx = re.sub(r"(?ms)^\s*\.section\s+\.debug.*", "", kernel.ptx)
    lines = (re.sub(r"[ \t]+", " ", line.split("//")[0]).strip() for line in ptx.splitlines())
    ptx = "".join(f"{line}\n" for line in lines if line and not re.match(r"\.(loc|file)\s|\$L__(tmp|func_)\w+:", line))
    target = re.findall(r"\.target (\w+)", ptx)[0]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.ptx").write_text(ptx)
    subprocess.run([tool("ptxas"), f"-arch={target}", folder / "kernel.ptx", "-o", os.devnull], check=True)

    params, chosen = [], iter(kernel.tensor_maps)
    for argument in arguments:
        params += argument.parameters(next(chosen)) if isinstance(argument, Tensor) else [parameter(argument)]
    buffers = [argument.buffer if isinstance(argument, Tensor) else argument for argument in arguments]
    unused = [{"type": "ptr", "buffer": None, "note": note} for note in kernel.unused_pointers]
    launch = {
        "about": about,
        "producer": kernel.producer,
        "entry": kernel.entry,
        "target": target,
        "grid": grid,
        "block": kernel.block,
        "cluster": [kernel.cluster_size, 1, 1],
        "dynamic_shared_bytes": kernel.shared_bytes,
    }
    tables = {
        "params": params + unused,
        "buffers": [buffer.write(folder) for buffer in buffers if isinstance(buffer, Buffer)],
    }
    fields = [f' "{key}": {json.dumps(value)}' for key, value in launch.items()]
    for key, rows in tables.items():
        fields.append(f' "{key}": [\n' + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n ]")
    (folder / "case.json").write_text("{\n" + ",\n".join(fields) + "\n}\n")


def compile_triton(
    sm: int, function: Any, arguments: list[Argument], constants: dict[str, Any], warps: int, blocks: int = 1
) -> Kernel:
    signature, attributes = {}, {}
    for index, (name, argument) in enumerate(zip(function.arg_names, arguments, strict=False)):
        if isinstance(argument, Buffer):
            signature[name] = "*" + TRITON_TYPES[argument.dtype]
        elif isinstance(argument, Tensor):
            signature[name] = argument.signature()
        else:
            signature[name] = "fp32" if isinstance(argument, float) else "i32"
        if isinstance(argument, Buffer) or (isinstance(argument, int) and argument % 16 == 0):
            attributes[(index,)] = [["tt.divisibility", 16]]
    signature.update(dict.fromkeys(constants, "constexpr"))
    source = GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
    compiled = triton.compile(
        source(function, signature, constants, attributes),
        target=GPUTarget("cuda", sm, 32),
        options={"num_warps": warps, "num_ctas": blocks, "num_stages": 3, "ptx_version": 88},
    )
    meta, producer = compiled.metadata, f"triton {triton.__version__}"
    assert meta.global_scratch_size == 0 and meta.profile_scratch_size == 0
    scratch = ("global scratch", "profile scratch")
    block, maps = [32 * meta.num_warps, 1, 1], tuple(meta.tensordesc_meta or ())
    return Kernel(compiled.asm["ptx"], producer, meta.name, block, meta.shared, scratch, blocks, maps)


def compile_cuda(
    entry: str, block: list[int], source: str = "kernels.cu", flags: Sequence[str] = ("-arch=sm_89",)
) -> Kernel:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "kernel.ptx"
        command = [str(tool("nvcc")), "-ptx", "-std=c++17", f"-DCASE_{entry}", *flags]
        subprocess.run([*command, HERE / source, "-o", output], check=True)
        ptx = output.read_text()
    return Kernel(ptx, "nvcc " + re.findall(r", V([\d.]+)", ptx)[0], entry, block)
