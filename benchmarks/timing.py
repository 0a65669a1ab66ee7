"""Side-by-side timing. Contenders take turns, so a machine that changes speed slows them all alike."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def jitted_timer(function: Callable, *arguments: object, calls: int = 5) -> Callable[[], float]:
    import jax

    compiled = jax.jit(function)
    return lambda: seconds(lambda: [jax.block_until_ready(compiled(*arguments)) for _ in range(calls)]) / calls


def side_by_side(contenders: Mapping[str, Callable[[], float]], rounds: int = 9) -> dict[str, float]:
    """The median of what each contender reports, after a round to warm up."""
    times = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(turn[name] for turn in times) for name in contenders}


class Peer:
    """A script in another environment, which answers each line with a line of JSON."""

    def __init__(self, python: str, script: str, *arguments: object) -> None:
        command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, request: str):
        print(request, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def serve(answers: Mapping[str, Callable[[], object]]) -> None:
    for line in sys.stdin:
        print(json.dumps(answers[line.strip()]()), flush=True)


def processor_name() -> str:
    about = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", about.read_text() if about.exists() else "")
    return f"{model[1] if model else platform.processor() or platform.machine()}, {os.cpu_count()} cores"


def report(**figures: object) -> None:
    import jax

    device = jax.devices()[0]
    hardware = processor_name() if device.platform == "cpu" else device.device_kind
    print(json.dumps({"hardware": hardware, "jax": jax.__version__, **figures}, indent=2))
