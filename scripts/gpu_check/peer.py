"""Times PyTorch on fluxcore's work, with random data. Each result is a line of JSON, printed as soon as it is known.

    python3 -m gpu_check.peer flux-dev

A step is timed eager and then with its blocks compiled, each as a CUDA graph, with the fastest attention back end.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .flux_torch import HEAD_SIZE, MODELS, Config, Transformer

ATTENTION_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# A shorter burst would hide the power limit.
STEP_SECONDS = 2.0
KERNEL_SECONDS = 0.05

Work = Callable[[], object]


def random(device: str, *sizes: int) -> Tensor:
    return torch.randn(sizes, dtype=torch.bfloat16, device=device)


def graphed(work: Work, repeats: int) -> Work:
    """So many runs as one CUDA graph, which takes Python's overhead out of the time."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    # Libraries choose their kernels and allocate on first use, which a capture does not allow.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    return graph.replay


def seconds(work: Work, device: str, least_seconds: float, batch: int = 1) -> float:
    """The mean time of `work`. The host waits after each `batch` of runs."""
    if device == "cpu":
        run, wait, batch = work, torch.cpu.synchronize, 1
    else:
        run, wait = graphed(work, batch), torch.cuda.synchronize
    run()
    wait()
    started, runs = time.perf_counter(), 0
    while runs == 0 or time.perf_counter() - started < least_seconds:
        run()
        wait()
        runs += batch
    return (time.perf_counter() - started) / runs


def kernel_seconds(work: Work, device: str) -> float:
    return seconds(work, device, KERNEL_SECONDS, batch=20)


def attention_seconds(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> dict[str, float]:
    """For each back end that takes these operands."""

    def attend() -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    times = {}
    for name, backend in ATTENTION_BACKENDS.items():
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they only say why a back end declines
            try:
                attend()
            except RuntimeError:
                continue
            times[name] = kernel_seconds(attend, q.device.type)
    return times


def random_transformer(config: Config, device: str) -> Transformer:
    with torch.device("meta"):
        model = Transformer(config).to(torch.bfloat16)
    for name, parameter in model.to_empty(device=device).named_parameters():
        parameter.fill_(1) if "norm" in name else parameter.normal_(std=0.015)
    return model


@torch.no_grad()
def time_steps(config: Config, text_tokens: int, side: int, device: str, least_seconds: float) -> None:
    model, tokens = random_transformer(config, device), side * side
    text, pooled = random(device, text_tokens, config.text_width), random(device, config.pooled_width)
    context, latent = model.prepare(text, pooled, (side, side), 0.5, 3.5), random(device, tokens, config.channels)

    heads = (1, text_tokens + tokens, config.width // HEAD_SIZE, HEAD_SIZE)
    q, k, v = (random(device, *heads).transpose(1, 2) for _ in range(3))
    backends = attention_seconds(q, k, v)
    best = min(backends, key=backends.__getitem__)

    def report(mode: str) -> None:
        step = seconds(lambda: model(latent, context), device, least_seconds)
        if not model(latent, context).isfinite().all():
            raise SystemExit(f"the {mode} step is not finite, so its time means nothing")
        print(json.dumps({"mode": mode, "seconds": step, "attention": best, "torch": torch.__version__}), flush=True)

    with sdpa_kernel(ATTENTION_BACKENDS[best]):
        report("eager")
        # Blocks of one class share their compiled code, so this compiles twice, and not once for each block.
        for block in (*model.double_blocks, *model.single_blocks):
            block.compile(fullgraph=True, dynamic=False)
        report("compiled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model of that kind on the CPU")
    arguments = parser.parse_args()
    config = MODELS[arguments.model]
    if arguments.rehearse:
        time_steps(replace(config, width=HEAD_SIZE, double_blocks=2, single_blocks=2), 8, 4, "cpu", KERNEL_SECONDS)
    else:
        time_steps(config, 512, 64, "cuda", STEP_SECONDS)


if __name__ == "__main__":
    main()
