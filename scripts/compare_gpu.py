#!/usr/bin/env python3
"""Sets the times of `fluxcore bench kernels --json` beside those of PyTorch on the same shapes.

    fluxcore bench kernels flux-dev:q8 --json | scripts/compare_gpu.py

On a GPU, that is cuBLAS in BF16, FP8 or INT8, each of PyTorch's attention back ends, and cuDNN. They are timed without
the epilogues that fluxcore's times include. Over 100% means that fluxcore is faster than the best of them.
"""

import argparse
import json
import sys
from typing import Any

import torch
from gpu_check.peer import attention_seconds, kernel_seconds, random
from torch.nn import functional

Shape = dict[str, Any]


def linear(shape: Shape, kernel: str, device: str) -> dict[str, float]:
    x, weight = random(device, shape["m"], shape["k"]), random(device, shape["n"], shape["k"])
    if "_fp8_" in kernel:
        x, weight, one = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn), torch.ones((), device=device)
        # Like ours, the fast accumulation sums all of K in the tensor cores.
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": device == "cuda"}
        return {"fp8": kernel_seconds(lambda: torch._scaled_mm(x, weight.T, one, one, **options), device)}
    if "_int8_" in kernel:
        x, weight = (30 * x).to(torch.int8), (30 * weight).to(torch.int8)
        return {"int8": kernel_seconds(lambda: torch._int_mm(x, weight.T), device)}
    return {"bf16": kernel_seconds(lambda: functional.linear(x, weight), device)}


def attention(shape: Shape, _kernel: str, device: str) -> dict[str, float]:
    heads, size = shape["heads"], shape["head_size"]
    q, k, v = (random(device, 1, shape[rows], heads, size).transpose(1, 2) for rows in ("queries", "keys", "keys"))
    return attention_seconds(q, k, v, shape["causal"])


def conv(shape: Shape, _kernel: str, device: str) -> dict[str, float]:
    scale = 2 if shape["upsamples"] else 1
    sizes = [(1, shape["from"], scale * shape["height"], scale * shape["width"]), (shape["to"], shape["from"], 3, 3)]
    image, taps = (random(device, *size).contiguous(memory_format=torch.channels_last) for size in sizes)
    return {"bf16": kernel_seconds(lambda: functional.conv2d(image, taps, stride=shape["stride"], padding=1), device)}


PEERS = {"linear": linear, "attention": attention, "conv": conv}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses this script")
    device = parser.parse_args().device
    report = json.load(sys.stdin)
    torch.backends.cudnn.benchmark = True

    print(f"{report['model']}: fluxcore on {report['device']}, PyTorch {torch.__version__} on {device}")
    if report["simulated"] or device == "cpu":
        print("THIS IS A REHEARSAL: the times and their ratios say nothing about a real card")
    print(f"{'':<82}{'ms':>9}{'PyTorch':>9}")
    # A step's kernels matter most, so they come first.
    for row in sorted(report["kernels"], key=lambda row: row["stage"] != "step"):
        shape, ours = row["shape"], row["seconds"]
        sizes = " ".join(str(size) for size in shape.values() if type(size) is int)
        line = f"{row['stage']:<14}{row['kernel'].split('+')[0]:<38}{sizes:<24}{row['count']:>5}x{ours * 1e3:9.3f}"
        if shape["kind"] in PEERS and (theirs := PEERS[shape["kind"]](shape, row["kernel"], device)):
            best = min(theirs.values())
            each = ", ".join(f"{name} {time * 1e3:.3f}" for name, time in theirs.items())
            line += f"{best * 1e3:9.3f}{best / ours:7.0%}  {each}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
