"""A model as a `torch.export` program, which needs nothing but torch."""

import io
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle import storage
from treadle.errors import ConfigurationError
from treadle_tasks.recipes import BuiltInRecipe
from treadle_tasks.scoring import TrainedModel

CARD = "treadle.json"


def export(model_file: Path, output: str) -> None:
    """Write the program, with the model's card inside it as the extra file treadle.json."""
    model = TrainedModel(model_file, use_gpu=False)
    if isinstance(model.recipe, BuiltInRecipe):
        network, example = model.recipe.predictor(model.module), model.recipe.example_inputs()
    else:
        network = model.module
        example = _own_example(getattr(network, "example_input_array", None))
    network.eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.data = parameter.contiguous()  # the archive is unsure of other layouts
    sizes = torch.export.ShapesCollection()
    for tensor in example:
        sizes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(network, example, dynamic_shapes=sizes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths on this machine
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={CARD: json.dumps(asdict(model.card))})
    storage.write_bytes(output, archive.getvalue())


def _own_example(given: Any) -> tuple[Tensor, ...]:
    example = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in example):
        raise ConfigurationError(
            "To export your own Module, set its `example_input_array` to a batch that `forward` "
            "takes: a tensor, or a tuple of them."
        )
    # A batch of one would fix the batch size at one.
    return tuple(torch.cat([tensor, tensor]) for tensor in example)
