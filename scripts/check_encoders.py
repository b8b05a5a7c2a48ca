#!/usr/bin/env python3
"""Checks the text encoders against transformers on small models with real, trained weights. It needs the network.

    scripts/with-sim scripts/check_encoders.py [--devices cpu,cuda]

Trained encoders have activations in the tens of thousands, which random checkpoints lack. The reference is float32, and
fluxcore, which works in BF16, passes if it is no further from that than transformers' own BF16 run, give or take a
quarter. The error is each row's distance over its length, averaged over the rows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
T5 = "google/flan-t5-small"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A weathered lighthouse on a basalt cliff at dawn, seen from a small boat. Gulls circle the lamp, fog lies on the "
    'water, and a sign by the door reads "No. 7". Soft light, 35 mm film, shallow depth of field.'
)
LENGTH = 160
TAPS = (10, 20, 30)
HEAD_SIZE = 128
SLACK = 1.25


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    checkpoint: Path
    ids: list[int]
    real: tuple[int, int]
    reference: Callable[[torch.dtype], Tensor]


def download(repo: str) -> Path:
    return Path(snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"]))


def t5_case() -> Case:
    """As FLUX.1 runs T5: padded, with no mask."""
    folder = download(T5)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, padding="max_length", max_length=LENGTH).input_ids

    def reference(dtype: torch.dtype) -> Tensor:
        encoder = transformers.T5EncoderModel.from_pretrained(folder, dtype=dtype)
        return encoder(torch.tensor([ids])).last_hidden_state[0]

    return Case(T5, "t5", folder / "model.safetensors", ids, (0, LENGTH), reference)


def widen_heads(source: Path, out: Path) -> Path:
    """Writes the same function with heads of 128, the size that FLUX.2's encoders have, in place of 64.

    Each half of a head is followed by zeros. Squaring RoPE's base keeps the real pairs' frequencies, and the queries
    grow to make up for attention's smaller scale.
    """
    model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32)
    config, state = model.config, model.state_dict()
    growth = HEAD_SIZE // config.head_dim

    def spread(rows: Tensor) -> Tensor:
        halves = rows.unflatten(0, (-1, config.head_dim // 2))
        return torch.cat([halves] + [torch.zeros_like(halves)] * (growth - 1), dim=1).flatten(0, 1)

    for name, weight in state.items():
        if "o_proj" in name:
            state[name] = spread(weight.T).T.contiguous()
        elif "self_attn" in name:
            state[name] = spread(weight) * (growth**0.5 if "q_proj" in name else 1)
    save_file(state, out / "model.safetensors")
    theta = config.rope_parameters["rope_theta"] ** growth
    settings = {"model_type": "llama", "rope_theta": theta, "rms_norm_eps": config.rms_norm_eps}
    (out / "config.json").write_text(json.dumps(settings))
    return out / "model.safetensors"


def decoder_cases(scratch: Path) -> Iterator[Case]:
    """As FLUX.2 runs its encoders: three depths side by side, with padding that is hidden as keys but kept as rows."""
    folder = download(DECODER)
    checkpoint, tokenizer = widen_heads(folder, scratch), transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], tokenize=False)
    for side in ("left", "right"):
        inputs = tokenizer(chat, padding="max_length", max_length=LENGTH, padding_side=side, return_tensors="pt")

        def reference(dtype: torch.dtype, inputs: transformers.BatchEncoding = inputs) -> Tensor:
            model = transformers.AutoModel.from_pretrained(folder, dtype=dtype)
            model.norm = torch.nn.Identity()  # the last tap is this model's last layer
            states = model(**inputs, output_hidden_states=True).hidden_states
            return torch.cat([states[tap][0] for tap in TAPS], dim=-1)

        real = inputs.attention_mask[0].nonzero()
        span = (int(real.min()), int(real.max()) + 1)
        yield Case(f"{DECODER}, padded {side}", "language", checkpoint, inputs.input_ids[0].tolist(), span, reference)


def encode(case: Case, device: str, precision: str = "exact") -> tuple[str, Tensor]:
    """The device's name, and fluxcore's conditioning."""
    command = ["cargo", "run", "--quiet", "--example", "encode", "--"]
    command += [case.kind, str(case.checkpoint), device, precision]
    request = json.dumps({"ids": case.ids, "real": case.real}).encode()
    result = subprocess.run(command, cwd=ROOT, input=request, capture_output=True, check=False)
    if result.returncode:
        sys.exit(result.stderr.decode())
    values = torch.frombuffer(bytearray(result.stdout), dtype=torch.float32)
    return result.stderr.decode().splitlines()[-1], values.view(len(case.ids), -1)


def errors(case: Case, values: Tensor, expected: Tensor) -> dict[str, float]:
    """Apart for the prompt and its padding, so that neither can hide the other."""
    by_row = (values.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    is_real = torch.zeros(len(by_row), dtype=torch.bool)
    is_real[slice(*case.real)] = True
    groups = {"prompt": by_row[is_real], "padding": by_row[~is_real]}
    return {name: float(rows.mean()) for name, rows in groups.items() if len(rows)}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", default="cpu,cuda")
    devices, failures = parser.parse_args().devices.split(","), 0
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        for case in [t5_case(), *decoder_cases(Path(scratch))]:
            expected = case.reference(torch.float32)
            theirs = errors(case, case.reference(torch.bfloat16), expected)
            print(f"{case.name}: largest value {expected.abs().max():.0f}")
            for device in devices:
                name, values = encode(case, device)
                for rows, error in errors(case, values, expected).items():
                    passed = error <= SLACK * theirs[rows]
                    failures += not passed
                    verdict = "ok" if passed else "FAILED"
                    print(f"  {name:28}{rows:8} {error:.2%}, transformers in BF16 {theirs[rows]:.2%}  {verdict}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
