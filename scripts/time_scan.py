#!/usr/bin/env python3
"""Times `fluxcore list` over a ComfyUI folder of 1,000 files, first with no cache and then warm: time_scan.py BINARY

Nine in ten are sparse LoRAs with as many tensors as one for FLUX.1. The rest are the demo's transformer, and one is junk.
"""

import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEMO = Path(__file__).resolve().parent.parent / "demo/model/transformer/diffusion_pytorch_model.safetensors"
WIDTH, RANK = 3072, 16


def write_lora(path: Path) -> None:
    header, size = {}, 2 * WIDTH * RANK
    layers = [f"transformer.single_transformer_blocks.{block}.attn.to_{part}" for block in range(152) for part in "qkv"]
    halves = [("lora_A", [RANK, WIDTH]), ("lora_B", [WIDTH, RANK])]
    for index, (layer, (half, shape)) in enumerate((layer, half) for layer in layers for half in halves):
        offsets = [index * size, (index + 1) * size]
        header[f"{layer}.{half}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + len(header) * size)


def time_list(binary: str, root: Path) -> float:
    started = time.perf_counter()
    command = [binary, "list", "--json", "--quiet", "--models-dir", str(root / "models")]
    rows = json.loads(subprocess.run(command, env={"HOME": str(root)}, capture_output=True, check=True).stdout)
    seconds = time.perf_counter() - started
    if (found := sum("role" in row for row in rows)) != 999:
        sys.exit(f"it listed {found} files, and not 999")
    return seconds


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        loras, models = root / "models/loras", root / "models/unet"
        for made in (loras, models):
            made.mkdir(parents=True)
        for number in range(900):
            write_lora(loras / f"{number}.safetensors")
        for number in range(99):
            shutil.copy(DEMO, models / f"{number}.safetensors")
        (models / "junk.safetensors").write_text("junk")
        first, *warm = (time_list(sys.argv[1], root) for _ in range(6))
    print(f"first {first:.2f} s, warm {statistics.median(warm):.2f} s")


if __name__ == "__main__":
    main()
