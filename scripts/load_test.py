#!/usr/bin/env python3
"""Loads `fluxcore serve` with demo requests, bad requests and disconnects, and watches its health and its memory.

Exits with 1 if a request gets anything but its own image or a proper error.
"""

import argparse
import hashlib
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

PROMPTS = [
    f"a {colour} {shape}" for colour in ("red", "green", "blue", "pink") for shape in ("ring", "cross", "square")
]
BAD = ['{"prompt": "a ring", "width": 17}', '{"prompt": ', '{"prompt": "a ring", "source_image": "AAAA"}', "[]"]


def job(index: int) -> dict[str, str | int]:
    return {"prompt": PROMPTS[index % len(PROMPTS)], "seed": index}


def expected_digests(binary: Path, count: int) -> list[str]:
    """From `fluxcore batch`, whose manifest keeps the order of the jobs."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = "\n".join(json.dumps(job(index)) for index in range(count))
        command: list[str | Path] = [binary, "batch", "-", "--out-dir", folder, "--model", "demo", "--quiet"]
        subprocess.run(command, input=jobs, text=True, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(row)["sha256"] for row in Path(folder, "manifest.jsonl").read_text().splitlines()]


def ask(address: str, index: int, digest: str) -> str:
    """Sends one good request, and sometimes something worse before it."""
    chance = random.Random(index)
    if chance.random() < 0.1:
        leaving = HTTPConnection(address)
        leaving.request("POST", chance.choice(["/api/generate", "/api/generate/stream"]), json.dumps(job(index)))
        time.sleep(chance.random() * 2)
        leaving.close()
    connection = HTTPConnection(address, timeout=300)
    if chance.random() < 0.1:
        connection.request("POST", "/api/generate", chance.choice(BAD))
        reply = connection.getresponse()
        if (reply.status, json.load(reply)["code"]) != (422, "VALIDATION_ERROR"):
            return f"{reply.status} for a bad request"
    connection.request("POST", "/api/generate", json.dumps(job(index)))
    reply = connection.getresponse()
    body = reply.read()
    connection.close()
    return "right" if hashlib.sha256(body).hexdigest() == digest else f"{reply.status} with other bytes"


def watch(address: str, pid: int, stop: threading.Event) -> tuple[list[float], list[float]]:
    """The milliseconds of each health check, and the server's resident megabytes at each."""
    waits: list[float] = []
    sizes: list[float] = []
    while not stop.wait(0.05):
        started, connection = time.perf_counter(), HTTPConnection(address, timeout=60)
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200
        waits.append(1e3 * (time.perf_counter() - started))
        connection.close()
        sizes.append(int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6)
    return waits, sizes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    digests = expected_digests(binary, arguments.requests)

    command = [binary, "serve", "--port", "0", "--model", "demo", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        address, stop, started = server.stdout.readline().strip().split("//")[1], threading.Event(), time.perf_counter()
        with ThreadPoolExecutor(1) as watcher, ThreadPoolExecutor(arguments.clients) as clients:
            watched = watcher.submit(watch, address, server.pid, stop)
            try:
                outcomes = Counter(clients.map(lambda index: ask(address, index, digests[index]), range(len(digests))))
            finally:
                stop.set()
                watched.exception()
                server.terminate()
        seconds, (waits, sizes) = time.perf_counter() - started, watched.result()

    fifths = [statistics.median(sizes[part * len(sizes) // 5 : (part + 1) * len(sizes) // 5]) for part in range(5)]
    print(f"{dict(outcomes)} in {seconds:.1f} s; the server exited with {server.returncode}")
    print(f"/health: median {statistics.median(waits):.1f} ms and worst {max(waits):.1f} ms, of {len(waits)}")
    print("resident MB, the median of each fifth of the run:", *(f"{size:.1f}" for size in fifths))
    return int(set(outcomes) != {"right"} or server.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
