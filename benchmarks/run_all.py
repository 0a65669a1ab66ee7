"""Run every benchmark on whatever device JAX finds, check the optics against float64, and write one JSON file."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS = (
    "precision",
    "metasurface_step",
    "modulator_step",
    "metasurface_scale",
    "large_benches",
    "pillar_mask",
    "lightfield_step",
    "microring_bank",
    "chip_step",
    "nonnegative_inference",
    "percolation_rate",
    "size_scaling",
    "waiting",
)
PEERS = {"metasurface_step": ("torch", "chromatix"), "modulator_step": ("chromatix",), "microring_bank": ("sax",)}


def run(name, flags):
    """Each has a process of its own, so that one's memory and JAX settings do not reach the next."""
    print(f"running {name}", file=sys.stderr)
    # Some start a second process, which needs room on the same device.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, str(Path(__file__).with_name(f"{name}.py")), *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=False)
    return json.loads(done.stdout or "{}") | ({"failed_with_status": done.returncode} if done.returncode else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=Path("runs/benchmarks.json"), help="[runs/benchmarks.json]")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--torch-python", help="a Python that has TorchOptics, to compare with it")
    parser.add_argument("--chromatix-python", help="a Python that has Chromatix and this JAX, to compare with it")
    parser.add_argument("--sax-python", help="a Python that has SAX, to compare with it")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    args = parser.parse_args()
    if args.to.exists() and not args.overwrite:
        parser.error(f"{args.to} exists: choose another --to, or pass --overwrite")
    given = {peer: python for peer in ("torch", "chromatix", "sax") if (python := getattr(args, f"{peer}_python"))}
    args.to.parent.mkdir(parents=True, exist_ok=True)
    about, results = {}, {}
    for name in args.only:
        results[name] = run(name, [f"--{peer}-python={given[peer]}" for peer in PEERS.get(name, ()) if peer in given])
        about |= {key: results[name].pop(key) for key in ("hardware", "jax") if key in results[name]}
        args.to.write_text(json.dumps(about | results, indent=2) + "\n")
    print(args.to.read_text(), end="")
    return int(any("failed_with_status" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
