"""`compile=True`: the step, its backward pass and the update as one graph, where they can be."""

import types
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from treadle.hook_table import Hook
from treadle.loops import formulas
from treadle.loops.automatic import AutomaticUpdate, as_scalar, loss_in
from treadle.messages import logger
from treadle.metrics.objects import metrics_in

if TYPE_CHECKING:
    from treadle.loops.run import Run

# Shapes and Python numbers are fixed in the whole graph. A few versions cover the usual changes.
_MOST_VERSIONS = 6
_METRICS = "the step updates a torchmetrics object"


class CompiledUpdate(AutomaticUpdate):
    """Falls back to compiling forward and backward alone, and then to nothing, saying why."""

    def __init__(self, run: "Run") -> None:
        import torch._dynamo

        super().__init__(run)
        _keep_metrics_eager(run)
        self._eager_step, self._applied = self._step, False
        self._keeps_gradients = run.hooks.opening("on_train_batch_end", 4) is not None
        self._whole: Hook | None = None
        if (obstacle := self._obstacle()) is not None:
            self._compile_step_alone(obstacle)
            return
        self._formulas = formulas.Formulas(self.optimizers)
        self._replays = run.strategy.root_device.type == "cuda"
        # The guards have checked the sizes already.
        backend: dict[str, Any] = {"triton.cudagraphs": self._replays, "size_asserts": False}
        self._whole = torch.compile(
            _private_copy(_whole_step), fullgraph=True, dynamic=False, options=backend
        )
        tracing = {"trace_autograd_ops": True, "record_runtime_overhead": False}
        run.cleanup.enter_context(
            torch._dynamo.config.patch({**tracing, "recompile_limit": _MOST_VERSIONS})
        )

    def train(self, batch: Any, index: int, last: bool) -> dict[str, Any] | None:
        settings = self._settings
        if self._whole is not None and settings.accumulate_grad_batches > 1:
            self._compile_step_alone("gradients are accumulated")
        if self._whole is None:
            return super().train(batch, index, last)
        groups, numbers = self._formulas.current()
        clipping = settings.gradient_clip_val, settings.gradient_clip_algorithm
        if self._replays:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            output, loss, gradients = self._whole(
                self._eager_step, batch, index, groups, numbers, clipping, self._keeps_gradients
            )
        except _compiler_errors() as error:
            self._compile_step_alone(_reason(error))
            return super().train(batch, index, last)
        if loss is None:
            self._warn_of_none()
            return None
        if self._replays:  # The next replay writes to the same memory.
            output, loss = _detached(output), loss.clone()
            gradients = [(parameter, gradient.clone()) for parameter, gradient in gradients]
        self._applied = True
        self.losses.add(loss)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return {"loss": loss} if output is None else self._detached(output)

    def apply(self, index: int) -> bool:
        applied, self._applied = self._applied, False
        return applied or (self._whole is None and super().apply(index))

    def _obstacle(self) -> str | None:
        hooks = (
            *(self._step_end, self._before_backward, self._after_backward, self._before_step),
            *(self._before_zero_grad, self._own_zero_grad, self._own_backward, self._own_step),
            self._own_clipping,
        )
        obstacles = {
            "there are several ranks": self._connected,
            "fp16 must check each update for overflow": self.loss_scale is not None,
            "a profiler times its parts": self._run.profiler.is_measuring,
            "a hook runs between the step and the update": any(hooks),
            "the optimizer is not one stock SGD, Adam or AdamW": len(self._fused) != 1
            or not all(
                one and one.is_usable() and formulas.covers(one.optimizer) for one in self._fused
            ),
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _compile_step_alone(self, reason: str) -> None:
        _say(self._run, f"the update is not compiled with the step, because {reason}.")
        self._whole = None
        eager, compiled = self._eager_step, torch.compile(_private_copy(_call))

        def step(batch: Any, index: int) -> Any:
            try:
                return compiled(eager, batch, index)
            except _compiler_errors() as error:
                _say(self._run, f"nothing is compiled, because {_reason(error)}.")
                self._metrics.deferred.clear()
                self._step = eager
                return eager(batch, index)

        self._step = step


def _keep_metrics_eager(run: "Run") -> None:
    """Compiled, a torchmetrics object that is given outputs with gradients can sum wrongly."""
    metrics = metrics_in(run.module).values()
    # `forward` on its class, since a copy of the object would carry an instance's along.
    classes = {next(c for c in type(one).__mro__ if "forward" in vars(c)) for one in metrics}
    for owner, name in [*product(classes, ["forward"]), *product(metrics, ["update", "compute"])]:
        original = getattr(owner, name)
        run.cleanup.callback(setattr, owner, name, original)
        setattr(owner, name, torch.compiler.disable(original, reason=_METRICS))


def _whole_step(
    step: Hook,
    batch: Any,
    index: int,
    groups: list[formulas.Group],
    numbers: Tensor,
    clipping: tuple[float | None, str | None],
    keep_gradients: bool,
) -> tuple[Any, Tensor | None, list[tuple[Tensor, Tensor]]]:
    output = step(batch, index)
    if output is None:
        return None, None, []
    loss = as_scalar(loss_in(output))
    parameters = [parameter for group in groups for parameter in group.parameters]
    gradients = formulas.clipped(
        torch.autograd.grad(loss, parameters, allow_unused=True), *clipping
    )
    extras = None if isinstance(output, Tensor) else _detached(output)
    with torch.no_grad():
        formulas.apply(groups, numbers, gradients)
    kept = [(p, g) for p, g in zip(parameters, gradients) if g is not None and keep_gradients]  # noqa: B905
    return extras, loss.detach(), kept


def _detached(value: Any) -> Any:
    """Copies, since the update may change what an output is a view of."""
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_detached(item) for item in value])
    return value.detach().clone() if isinstance(value, Tensor) else value


def _call(step: Hook, batch: Any, index: int) -> Any:
    return step(batch, index)


def _private_copy(function: Any) -> Hook:
    """torch keeps compiled versions, and counts them, by code object. Each fit gets its own."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def _compiler_errors() -> tuple[type[Exception], ...]:
    errors = torch._dynamo.exc
    return errors.TorchDynamoException, errors.FailOnRecompileLimitHit


def _reason(error: Exception) -> str:
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return "the step's shapes or Python numbers keep changing"
    if _METRICS in str(error):
        return _METRICS
    return f"torch.compile reports: {str(error).strip().splitlines()[0].rstrip('.')}"


def _say(run: "Run", message: str) -> None:
    if run.strategy.is_global_zero:
        logger.warning("compile=True: %s", message)


@contextmanager
def compile_children(run: "Run") -> Iterator[None]:
    """Under manual optimisation, compile each network that the module holds, for this fit."""
    _say(run, "optimisation is manual, so only the submodules are compiled.")
    _keep_metrics_eager(run)
    networks = [one for one in _networks(run.module) if one._compiled_call_impl is None]
    for network in networks:
        network.compile()
    try:
        yield
    finally:
        for network in networks:
            network._compiled_call_impl = None


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _networks(child)
        elif next(child.parameters(), None) is not None:
            yield child
