"""`python -m benchmarks [NAME ...]` prints a table; `--write` puts it in docs/performance.md."""

import argparse
import json
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.harness import HEADER, Row

MODULES = {
    "cpu": ["loop", "overheads", "ranks", "wide"],
    "cuda": ["loop", "overheads", "ranks", "wide"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {MODULES['cpu']}; all by default")
    parser.add_argument("--device", choices=list(MODULES), help="by default, all that are here")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for device in [arguments.device] if arguments.device else present:
        print(HEADER)
        for name in arguments.names or MODULES[device]:
            for row in import_module(f"benchmarks.{name}").rows(device):
                print(*row.lines(), sep="\n", flush=True)


main()
