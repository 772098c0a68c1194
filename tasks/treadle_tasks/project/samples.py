"""The data that a new project starts with: a part of Fashion-MNIST, or made-up samples."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np

FOLDER = Path("data/sample")
TARGET = "price"

_SHIPPED = Path(__file__).parent.parent / "samples"


def data(recipe: str) -> dict[Path, bytes]:
    """A recipe's sample files, by their place in a project."""
    makers: dict[str, Callable[[], dict[str, bytes]]] = {
        "images": lambda: _shipped("images"),
        "table": _houses,
        "graphs": _clouds,
        "custom": _spirals,
    }
    return {FOLDER / name: content for name, content in makers[recipe]().items()}


def code(recipe: str) -> dict[Path, bytes]:
    """The Python files that a recipe starts with."""
    return (
        {Path(name): text for name, text in _shipped(recipe).items()} if recipe == "custom" else {}
    )


def _shipped(name: str) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (_SHIPPED / name).iterdir() if path.is_file()}


def _houses() -> dict[str, bytes]:
    """Sales whose price follows from numbers, a category and a date, with gaps and noise."""
    random = np.random.default_rng(0)
    districts = {"centre": 4.2, "harbour": 3.5, "hills": 3.0, "old town": 3.8, "outskirts": 2.2}
    lines = ["sold,district,area,rooms,built,garden,price"]
    for day in np.sort(random.integers(0, 3 * 365, 2000)):
        district = str(random.choice(list(districts)))
        area = round(random.lognormal(4.4, 0.35), 1)
        rooms = max(1, round(area / 28 + random.normal(0, 0.6)))
        built = int(random.integers(1900, 2021))
        garden = random.random() < (0.1 if district == "centre" else 0.5)
        factor = (1 + 0.25 * ((built - 1965) / 60) ** 2) * (1 + 0.1 * garden) * (1 + day / 7000)
        price = 1000 * round(districts[district] * area * factor * random.lognormal(0, 0.05))
        year = "" if random.random() < 0.05 else built
        sold = np.datetime64("2022-01-01") + day
        lines.append(f"{sold},{district},{area},{rooms},{year},{'yes' if garden else 'no'},{price}")
    return {"houses.csv": "\n".join([*lines, ""]).encode()}


def _clouds() -> dict[str, bytes]:
    """Heat sources on a plate. A point's temperature depends on the sources around it."""
    random = np.random.default_rng(0)
    files = {}
    for nodes in (24, 32, 40):
        pos = random.random((80, nodes, 2), np.float32)
        x = random.standard_normal((80, nodes, 1), np.float32)
        weights = np.exp(-np.square(pos[:, :, None] - pos[:, None]).sum(-1) / 0.02)
        archive = io.BytesIO()
        np.savez(archive, pos=pos, x=x, y=20 + 5 * weights @ x)
        files[f"plates_{nodes}.npz"] = archive.getvalue()
    return files


def _spirals() -> dict[str, bytes]:
    random = np.random.default_rng(0)
    arms, radii = random.integers(0, 3, 1500), random.uniform(0.2, 2, 1500)
    angles = 2 * np.pi * arms / 3 + 2 * radii + random.normal(0, 0.25, 1500)
    points = zip(radii * np.cos(angles), radii * np.sin(angles), arms, strict=True)
    lines = ["x,y,class", *(f"{x:.4f},{y:.4f},{arm}" for x, y, arm in points), ""]
    return {"spirals.csv": "\n".join(lines).encode()}
