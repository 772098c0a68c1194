"""Scripts in Lightning's style run on both libraries, and their checkpoints cross over."""

import re
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore")
SCRIPTS = Path(__file__).parent / "scripts"


def run(name, library):
    """The script's variables. Only its import lines differ between the libraries."""
    source = (SCRIPTS / f"{name}.py").read_text()
    source = re.sub(r"^(import|from) lightning(\.pytorch)?", rf"\1 {library}", source, flags=re.M)
    variables = {"__name__": name}
    exec(compile(source, name, "exec"), variables)
    return variables


@pytest.mark.parametrize("name", ["classifier", "gan", "autoencoder", "text"])
def test_a_script_learns_as_well_on_treadle(name):
    theirs, ours = run(name, "lightning.pytorch"), run(name, "treadle")
    assert ours["L"].__name__ == "treadle"
    assert ours["error"] < min(theirs["error"] + 0.1, 0.15)


def test_checkpoints_cross_in_both_directions():
    runs = [run("classifier", library) for library in ("lightning.pytorch", "treadle")]
    for writer, reader in (runs, runs[::-1]):
        path, model = writer["best"].best_model_path, writer["trainer"].lightning_module
        loaded = reader["Classifier"].load_from_checkpoint(path)
        assert loaded.hparams.width == 24
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_fit_resumes_from_lightnings_checkpoint():
    theirs, ours = run("classifier", "lightning.pytorch"), run("classifier", "treadle")
    first = theirs["L"].Trainer(
        max_epochs=3, accelerator="cpu", callbacks=[theirs["EarlyStopping"]("val_loss", 9, 1)]
    )
    first.fit(theirs["Classifier"](), datamodule=theirs["Quadrants"]())
    second = ours["L"].Trainer(max_epochs=3, accelerator="cpu")
    second.fit(
        ours["Classifier"](),
        ours["Quadrants"](),
        ckpt_path=first.checkpoint_callback.best_model_path,
    )
    assert (first.global_step, second.global_step) == (38, 57)
    assert next(iter(second.optimizers[0].state.values()))["step"] == 57
