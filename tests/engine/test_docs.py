import dataclasses
import inspect
import re

from tests.engine.models import ROOT
from tests.support.manual import blocks
from treadle import Callback, Trainer
from treadle.settings import Settings


def test_the_guides_example_runs_and_then_resumes(capsys):
    _, example = blocks("docs/engine.md", "python")[0]
    for _ in range(2):
        exec(example, {"__name__": "example"})
    printed = capsys.readouterr().out
    assert printed.count("Epoch 1/10") == printed.count("Resuming from step") == 1


def test_the_reference_names_every_argument_and_hook():
    reference = (ROOT / "docs/engine-reference.md").read_text()
    arguments = [field.name for field in dataclasses.fields(Settings)]
    arguments += list(inspect.signature(Trainer._configure).parameters)[1:]
    hooks = [re.sub("validation|test|predict", "X", n) for n in vars(Callback) if n[:3] == "on_"]
    assert [name for name in (*arguments, *hooks) if name not in reference] == []
