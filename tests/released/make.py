"""Store what this Treadle writes, for later ones to open: `python -m tests.released.make`.

Run it once for each release. It writes tests/released/VERSION/, which then never changes:

    checkpoints.tar.xz   FIT/stopped.ckpt, and FIT/end.pt with the weights of the unbroken fit
    NAME.tar.xz          NAME/            a project after one night and a `dvc repro`
                         remote/          its DVC remote and store, unless it has no remote
                         new/             inputs
                         predictions.csv  what `treadle predict` made of them
"""

import contextlib
import io
import shutil
import socket
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import treadle
from tests.flows.cluster import Cluster, Project
from tests.released import fits
from treadle.callbacks import ModelCheckpoint
from treadle.version import __version__
from treadle_tasks import params

HERE = Path(__file__).parent

# Scratch files, and records of where and by whom a project was used.
LEFT_OUT = (
    *(".git/hooks", ".git/logs", ".dvc/tmp", "__pycache__"),
    *(".treadle/runs", ".treadle/records-*", ".treadle/models", ".treadle/lightning_logs"),
)

SETUP = """\
    def setup(self, stage: str | None = None) -> None:
"""
SETUP_WITH_SCALER = """\
    def prepare_data(self) -> None:
        points = self.read()[:, :2]
        scaler = {"mean": points.mean(0).tolist(), "std": points.std(0).tolist()}
        (self.data_dir / "scaler.json").write_text(json.dumps(scaler))

    def setup(self, stage: str | None = None) -> None:
        scaler = json.loads((self.data_dir / "scaler.json").read_text())
        self.rows = self.read()
        self.rows[:, :2] -= torch.tensor(scaler["mean"])
        self.rows[:, :2] /= torch.tensor(scaler["std"])
"""
READ = """\
    def read(self) -> Tensor:
"""
ROWS = "        self.rows = torch.from_numpy(np.concatenate(tables))\n"


def store_checkpoints(folder):
    for name, fit in fits.FITS.items():
        (folder / name).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            saving = ModelCheckpoint(name, "{step}", every_n_train_steps=1, save_top_k=-1)
            treadle.seed_everything(0)
            torch.save(dict(fit([saving]).state_dict()), folder / name / "end.pt")
            for path in Path(name).glob(f"step={fits.STORED_STEP}.ckpt*"):
                shutil.move(path, folder / name / f"stopped{''.join(path.suffixes)}")


def write_table(folder, seed, rows):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(rows, 2)).round(3), columns=["a", "b"])
    table["shop"] = generator.choice(["north", "south", "west"], rows)
    table["day"] = np.datetime64("2024-01-01") + generator.integers(0, 365, rows)
    table["kind"] = np.where(table.a + table.b + (table.shop == "west") > 0.3, "up", "down")
    table.loc[::40, "b"] = None
    folder.mkdir(parents=True, exist_ok=True)
    table.to_csv(folder / f"{seed}.csv", index=False)


def write_images(folder, seed, count):
    generator = np.random.default_rng(seed)
    for number in range(count):
        kind = ("across", "down")[number % 2]
        pixels = generator.integers(0, 4, (8, 8), np.uint8) * 20
        (pixels if kind == "across" else pixels.T)[generator.integers(8)] = 255
        (folder / kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / kind / f"{seed}-{number}.png")


def write_clouds(folder, seed, count):
    generator = np.random.default_rng(seed)
    pos = generator.random((count, 6, 2), np.float32).round(2)
    x = generator.standard_normal((count, 6, 1), np.float32).round(1)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{seed}.npz", pos=pos, x=x, y=(x + x.mean(1, keepdims=True)).round(1))


def table(root, init):
    write_table(root / "data/raw", 1, 600)
    write_table(root.parent / "new", 2, 30)
    init("--recipe", "table", "--data", root / "data/raw", "--target", "kind")
    sizes = {"model.members": 2, "model.width": 16, "model.depth": 1, "trainer.batch_size": 32}
    return sizes | {"trainer.max_epochs": 12, "optimizer.lr": 0.02}


def images(root, init):
    write_images(root / "data/raw", 1, 320)
    write_images(root.parent / "new", 2, 12)
    init("--recipe", "images", "--data", root / "data/raw")
    sizes = {"model.width": 8, "model.depth": 1, "trainer.batch_size": 16, "split.test": 0.25}
    return sizes | {"trainer.max_epochs": 10, "trainer.precision": 32}


def graphs(root, init):
    write_clouds(root / "data/raw", 1, 240)
    write_clouds(root.parent / "new", 2, 3)
    init("--recipe", "graphs", "--data", root / "data/raw")
    sizes = {"model.members": 2, "model.width": 8, "model.depth": 2, "trainer.batch_size": 16}
    return sizes | {"trainer.max_epochs": 10, "split.test": 0.3, "data.neighbours": 3}


def custom(root, init):
    init("--recipe", "custom")
    shutil.copytree(root / "data/sample", root.parent / "new")
    return {"model.args.hidden": 32}


def scaler(root, init):
    """The template, with a `prepare_data` that learns from the data."""
    settings = custom(root, init)
    code = (root / "my_model.py").read_text()
    for old, new in {
        "from pathlib": "import json\nfrom pathlib",
        SETUP: READ,
        ROWS: f"        return torch.from_numpy(np.concatenate(tables))\n\n{SETUP_WITH_SCALER}",
    }.items():
        assert code.count(old) == 1, f"The template no longer has {old!r}."
        code = code.replace(old, new)
    (root / "my_model.py").write_text(code)
    return settings


def store_project(cluster, folder, write):
    project = Project(folder / write.__name__, cluster.environment)
    project.root.mkdir(parents=True)
    settings = write(project.root, lambda *options: project.treadle("init", ".", *options))
    params.write_overrides(project.root, settings | {"resources.accelerator": "cpu"})
    if write is not custom:  # That one keeps its store in .treadle/.
        project.use_remote("../../remote")
    project.treadle("refresh")
    project.command("git", "add", "--all")
    project.command("git", "commit", "--message=Set up")
    project.treadle("deploy")
    cluster.post(f"/deployments/{cluster.deployment('nightly', project)['id']}/pause_deployment")
    night = cluster.finish(cluster.start("nightly", project))
    assert night["state_name"] == "Promoted", night["state"]["message"]
    project.command("dvc", "repro")
    project.treadle("predict", "../new", "--output", "../predictions.csv")
    print(project.name, project.models()[0]["metrics"], flush=True)


def texts(data):
    """A file's bytes, and those of what is compressed in it."""
    yield data
    with contextlib.suppress(zlib.error):  # git's objects, and snapshots
        yield zlib.decompress(data, zlib.MAX_WBITS | 32)


def pack(folder, target):
    """An archive, which also keeps git, DVC and ruff out of the stored projects."""
    private = [sys.prefix, HERE.parents[1], Path(treadle.__file__).parents[2]]
    private.append(f"@{socket.gethostname()}>")  # as git signs when it has no identity
    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            if any(one.match(pattern) for one in (name, *name.parents) for pattern in LEFT_OUT):
                continue
            entry = tarfile.TarInfo(name.as_posix())
            entry.mode, entry.mtime = path.stat().st_mode & 0o777, int(path.stat().st_mtime)
            if path.is_dir():
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
                continue
            data = path.read_bytes()
            found = [one for one in private for text in texts(data) if str(one).encode() in text]
            assert not found, f"{name} holds {found[0]}."
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def main():
    target = HERE / __version__
    if target.exists():
        sys.exit(f"{target} exists, and a release's files never change. Raise the version first.")
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        made, packed = Path(scratch, "made"), Path(scratch, "packed")
        packed.mkdir()
        store_checkpoints(made / "checkpoints")
        cluster = Cluster(Path(scratch), {})
        try:
            cluster.start_server()
            cluster.staff("cpu")
            for write in (table, images, graphs, custom, scaler):
                store_project(cluster, made / write.__name__, write)
        finally:
            cluster.stop()
        for folder in made.iterdir():
            pack(folder, packed / f"{folder.name}.tar.xz")
        shutil.move(packed, target)


if __name__ == "__main__":
    main()
