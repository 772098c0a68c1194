"""Keeping each benchmark's latest samples, and writing the table and the chart from them."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import HEADER, Row

MODULES = {
    "cpu": ["loop", "fashion", "ensemble", "overheads", "ranks", "wide", "preparation", "commands"],
    "cuda": ["loop", "ensemble", "overheads", "ranks", "wide"],
}
_TITLES = {"cpu": "CPU", "cuda": "GPU"}
_RESULTS = Path(__file__).with_name("results.json")
_DOCS = Path(__file__).parents[1] / "docs"
_PEERS = ("Lightning", "PINA")


def record(device: str, name: str, rows: list[Row]) -> None:
    """Replace one benchmark's figures, and leave those of the others and of other devices."""
    results = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
    measured = results.setdefault(device, {"rows": {}})
    measured["hardware"] = _hardware(device)
    measured["rows"][name] = [vars(row) for row in rows]
    text = json.dumps(results, ensure_ascii=False, sort_keys=False)
    short = re.sub(r"\d+\.\d{6,}(e-\d+)?", lambda number: f"{float(number[0]):.5g}", text)
    _RESULTS.write_text(short.replace('{"workload"', '\n{"workload"') + "\n")
    publish()


def publish() -> None:
    results, page = json.loads(_RESULTS.read_text()), _DOCS / "performance.md"
    between_markers = r"(?s)(?<=<!-- table -->\n).*(?=<!-- end of table -->)"
    page.write_text(re.sub(between_markers, lambda _: _table(results), page.read_text()))
    _draw([Row(**row) for name in MODULES["cpu"] for row in _rows(results, "cpu", name)])


def _rows(results: dict[str, Any], device: str, name: str) -> list[dict[str, Any]]:
    return results.get(device, {}).get("rows", {}).get(name, [])


def _table(results: dict[str, Any]) -> str:
    lines = [HEADER]
    for device, names in MODULES.items():
        hardware = results.get(device, {}).get("hardware", "not measured")
        lines.append(f"| **{_TITLES[device]}: {hardware}** | | | | | |")
        for name in names:
            found = [line for row in _rows(results, device, name) for line in Row(**row).lines()]
            lines += found or [f"| `{name}` | not measured | | | | |"]
    return "\n".join(lines) + "\n"


def _hardware(device: str) -> str:
    if device == "cuda":
        machine = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    else:
        details = Path("/proc/cpuinfo")
        model = details.exists() and re.search(r"model name\s*: (.*)", details.read_text())
        machine = f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}"
    return f"{machine}; torch {version('torch')}, Lightning {version('lightning')}"


def _draw(rows: list[Row]) -> None:
    """Each workload that has a target above 1, against whichever peer setting was fastest."""
    from matplotlib.figure import Figure

    bars = {}
    for row in rows:
        peers = [name for name in row.samples if name.startswith(_PEERS)]
        if peers and max(row.targets.values(), default=0) > 1:
            ratio, peer = min((row.ratio(name), name) for name in peers)
            bars[row.workload] = ratio, peer
    figure = Figure(figsize=(10, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [ratio for ratio, _ in bars.values()], color="#2a6f97")
    labels = [f"{ratio:.3g}× {peer}" for ratio, peer in bars.values()]
    axes.bar_label(drawn, labels, padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(1, 1000), xlabel="Times faster than the peer's fastest run (CPU)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_DOCS / "performance.png", dpi=100)
