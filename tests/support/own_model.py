"""Variants of the `custom` recipe's sample, made by editing its my_model.py as a user would."""

import numpy as np
import pandas as pd

ROWS = "        self.rows = torch.from_numpy(np.concatenate(tables))\n"
READ = """
    def read(self):
        files = sorted(self.data_dir.glob("*.csv"))
        return np.concatenate([np.loadtxt(f, "float32", delimiter=",", skiprows=1) for f in files])
"""
FIT = (
    "np.save(self.data_dir / 'scaler.npy', [self.read()[:, :2].mean(0), self.read()[:, :2].std(0)])"
)
SCALE = """        mean, deviation = torch.from_numpy(np.load(self.data_dir / "scaler.npy"))
        self.raw = self.rows[:, :2].clone()
        self.rows[:, :2] = (self.rows[:, :2] - mean) / deviation
"""


def edit(root, old, new, name="my_model.py"):
    text = (root / name).read_text()
    assert old in text
    (root / name).write_text(text.replace(old, new))


def add_prepare_data(root, *lines):
    body = "".join(f"        {line}\n" for line in lines)
    edit(root, "\n    def setup(", f"{READ}\n    def prepare_data(self):\n{body}\n    def setup(")


def add_scaler(root):
    add_prepare_data(root, FIT)
    edit(root, ROWS, ROWS + SCALE)
    edit(root, "points.numpy()", "self.raw.numpy()")


def right_half(root, folder):
    """A file with only the rows where x > 0, whose mean is not that of the training data."""
    table = pd.read_csv(root / "data/sample/spirals.csv")
    table[table.x > 0].to_csv(folder / "half.csv", index=False)
    return folder / "half.csv"


def accuracy(rows, predictions):
    return np.mean(pd.read_csv(predictions).prediction == pd.read_csv(rows).iloc[:, 2])
