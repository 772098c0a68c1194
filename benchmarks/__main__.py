"""Run benchmarks and print their rows. With --write, update docs/performance.md and its chart."""

import argparse
from importlib import import_module

import torch

from benchmarks import publishing
from benchmarks.harness import HEADER


def main() -> None:
    names = publishing.MODULES["cpu"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(names)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default, all that are here")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no benchmark {', '.join(unknown)}. Choose from {', '.join(names)}.")
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for device in [arguments.device] if arguments.device else present:
        print(HEADER)
        for name in publishing.MODULES[device]:
            if name in (arguments.names or names):
                rows = []
                for row in import_module(f"benchmarks.{name}").rows(device):
                    print(*row.lines(), sep="\n", flush=True)
                    rows.append(row)
                if arguments.write:
                    publishing.record(device, name, rows)


main()
