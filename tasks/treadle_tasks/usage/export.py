"""A model as a `torch.export` program, which needs nothing but torch."""

import contextlib
import io
import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from treadle import Module, storage
from treadle.errors import ConfigurationError
from treadle_tasks.recipes import BuiltInRecipe, probing, replay
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.recipes.seal import SealError, difference
from treadle_tasks.scoring import TrainedModel

CARD = "treadle.json"

Inputs = tuple[Tensor, ...]


def export(model: TrainedModel, output: str) -> None:
    """Write the program, with the model's card inside it as the extra file treadle.json."""
    with model.code.running():
        if isinstance(model.recipe, BuiltInRecipe):
            network, example = model.recipe.predictor(model.module), model.recipe.example_inputs()
            stored = tuple(model.seal.inputs) if model.seal else ()
        else:
            _require_alone(model)
            network, example = model.module, _own_example(model.module)
            stored = probing.arguments(model.module, model.seal.inputs) if model.seal else ()
        archive = _archive(network.eval().requires_grad_(False), example, asdict(model.card))
        program = torch.export.load(io.BytesIO(archive)).module()
        fits = [(x.shape[1:], x.dtype) for x in stored] == [(x.shape[1:], x.dtype) for x in example]
        _compare(model, network, program, stored if fits else example)
    storage.write_bytes(output, archive)


def _archive(network: nn.Module, example: Inputs, card: dict[str, Any]) -> bytes:
    for parameter in network.parameters():
        parameter.data = parameter.contiguous()  # the archive is unsure of other layouts
    sizes = torch.export.ShapesCollection()
    for tensor in example:
        sizes[tensor] = {0: torch.export.Dim.DYNAMIC}
    logging.disable(logging.WARNING)  # On a failure, torch prints the graph so far, twice.
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(network, example, dynamic_shapes=sizes)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ConfigurationError(
            f"torch.export cannot record the model ({cause}). `forward` must take "
            "example_input_array in any batch size, and must not branch on its tensors' values."
        ) from None
    finally:
        logging.disable(logging.NOTSET)
    # The archive keeps the example, and a user's may be real rows.
    program.example_inputs = tuple(map(torch.zeros_like, example)), {}
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths on this machine
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={CARD: json.dumps(card)})
    return archive.getvalue()


def _compare(model: TrainedModel, network: nn.Module, program: nn.Module, inputs: Inputs) -> None:
    """The network has just given the stored outputs, so it stands for them."""

    def outputs(run: Callable[..., Any]) -> list[Tensor]:
        with replay.repeatably():
            return list(probing.numbers(run(*map(Tensor.clone, inputs)), "").values())

    scale = next(iter(model.seal.scales.values()), None) if model.seal else None
    wanted = outputs(network)
    try:
        pairs = zip(wanted, outputs(program), strict=True)
        words = next(filter(None, (difference(then, now, scale) for then, now in pairs)), None)
    except Exception as error:
        words = f"cannot be computed ({str(error).splitlines()[0]})"
    if words:
        raise SealError(
            f"The exported program does not answer as the model does: its output {words}. The "
            "likely cause is Python code in `forward` that follows the batch, which "
            f"torch {torch.__version__} records only once. Nothing was written."
        )


def _require_alone(model: TrainedModel) -> None:
    """A program has no DataModule beside it."""
    assert isinstance(model.recipe, CustomRecipe)
    needs_data = bool(model.seal and model.seal.needs_data)
    if not (model.seal and model.seal.outputs):  # No replay can tell, so its `setup` must work.
        module = model.recipe.module()
        try:
            model.recipe.set_up(module)
        except Exception:
            needs_data = True
    if needs_data:
        raise ConfigurationError(
            "The Module's `setup` takes something from the DataModule, which an export would lack. "
            "Keep that in a buffer or in the arguments, let `setup` read it only in the stage "
            '"fit", and train again.'
        )


def _own_example(module: Module) -> Inputs:
    example = probing.example_of(module)
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in example):
        raise ConfigurationError(
            "To export your own Module, set its `example_input_array` to a batch that `forward` "
            "takes: a tensor, or a tuple of them."
        )
    # A batch of one would fix the batch size at one.
    return tuple(torch.cat([tensor, tensor]) for tensor in example)
