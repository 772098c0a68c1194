"""Stock SGD, Adam and AdamW through their fused kernels, without their Python wrappers.

The optimizer's own state and settings are used in place, so it can be saved, scheduled and
stepped as usual. Whatever is unusual about a step sends it through `optimizer.step()`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_set_grad_enabled = torch._C._set_grad_enabled
_increment_version = torch.autograd.graph.increment_version


def fused_form(optimizer: Optimizer) -> "FusedOptimizer | None":
    """`None` if the user has chosen an implementation, or the kernels would be unsafe."""
    if type(optimizer) not in (SGD, Adam, AdamW) or "zero_grad" in vars(optimizer):
        return None
    # Schedulers wrap `step` only to note that it ran. Any other replacement must be called.
    own_step = vars(optimizer).get("step")
    if own_step is not None and getattr(own_step, "_wrapped_by_lr_sched", None) is not True:
        return None
    if not all(_is_torchs(getattr(type(optimizer), name)) for name in ("step", "zero_grad")):
        return None
    return FusedOptimizer(optimizer) if all(map(_is_fusable, optimizer.param_groups)) else None


def _is_torchs(method: Any) -> bool:
    """False if something, such as a test's mock, has replaced the method on its class."""
    code = getattr(inspect.unwrap(method), "__code__", None) if inspect.isfunction(method) else None
    return code is not None and code.co_filename.startswith(torch.optim.__path__[0])


def match_strides(optimizer: Optimizer) -> None:
    """Fused kernels pair elements by address, and are silently wrong if layouts differ."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad = _laid_out_like(parameter, parameter.grad)
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if name != "step" and isinstance(value, Tensor) and value.shape == parameter.shape:
                    state[name] = _laid_out_like(parameter, value)


def conform_state(optimizer: Optimizer) -> None:
    """Put loaded state in the form that the kernels need."""
    match_strides(optimizer)
    for parameter, state in optimizer.state.items():
        if "step" in state:
            state["step"] = torch.as_tensor(state["step"]).to(parameter.device, torch.float32)


class FusedOptimizer:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._apply = _sgd if type(optimizer) is SGD else _adam
        self._checked_state: object = None
        self._checked_groups = 0
        self._fusable = True

    def zero_grad(self) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        optimizer = self.optimizer
        work = self._work() if self.is_usable() else None
        if work is None:
            match_strides(optimizer)
            optimizer.step()
            self._checked_state = None
            return
        before = torch.is_grad_enabled()
        _set_grad_enabled(False)
        try:
            for group, parameters, gradients, states in work:
                self._apply(group, parameters, gradients, states)
                _increment_version(parameters)  # So that autograd notices stale graphs.
        finally:
            _set_grad_enabled(before)

    def is_usable(self) -> bool:
        optimizer = self.optimizer
        groups = optimizer.param_groups
        if optimizer.state is not self._checked_state or len(groups) != self._checked_groups:
            self._checked_state, self._checked_groups = optimizer.state, len(groups)
            self._fusable = all(map(_is_fusable, groups))
            if self._fusable:
                conform_state(optimizer)
        return self._fusable and not (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )

    def _work(self) -> list[tuple[Any, list[Tensor], list[Tensor], list[Any]]] | None:
        """Each group's tensors; `None` if this step needs the optimizer's own code."""
        work, all_state = [], self.optimizer.state
        for group in self.optimizer.param_groups:
            parameters, gradients = [], []
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                if gradient.is_sparse:
                    return None
                if gradient.stride() != parameter.stride():
                    gradient = _laid_out_like(parameter, gradient)
                parameters.append(parameter)
                gradients.append(gradient)
            states = [all_state.get(p) for p in parameters] if has_state(group) else []
            if not all(states):
                if group.get("dampening"):  # Its first step is not one from a velocity of zero.
                    return None
                states = [state_for(self.optimizer, group, p) for p in parameters]
            if parameters:
                work.append((group, parameters, gradients, states))
        return work


def has_state(group: dict[str, Any]) -> bool:
    return "betas" in group or group["momentum"] != 0


def state_for(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """A parameter's state, made as the optimizer's first step would make it."""
    state: dict[str, Any] = optimizer.state[parameter]
    names = ["momentum_buffer"]
    if "betas" in group:
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device=parameter.device))
    state.update({name: torch.zeros_like(parameter) for name in names if name not in state})
    return state


def _is_fusable(group: dict[str, Any]) -> bool:
    chosen = group.get("fused") is False or group.get("foreach") is not None
    if chosen or group.get("differentiable") or group.get("capturable"):
        return False
    if any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ()))):
        return False
    parameters = group["params"]
    return len({(p.dtype, p.device) for p in parameters}) <= 1 and all(
        type(p) in (Tensor, torch.nn.Parameter)
        and p.dtype in (torch.float32, torch.float64)
        and p.device.type in ("cpu", "cuda")
        and p.layout is torch.strided
        and (p.is_contiguous() or torch.empty_like(p, device="meta").stride() == p.stride())
        for p in parameters
    )


def _laid_out_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    if tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter).copy_(tensor.detach())


def _sgd(group: Any, parameters: list[Tensor], gradients: list[Tensor], states: list[Any]) -> None:
    torch._fused_sgd_(
        parameters,
        gradients,
        [state["momentum_buffer"] for state in states],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=group["lr"],
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=False,
    )


def _adam(group: Any, parameters: list[Tensor], gradients: list[Tensor], states: list[Any]) -> None:
    steps = [state["step"] for state in states]
    # On the CPU a plain number would be wrapped in a tensor once for every parameter.
    torch._foreach_add_(steps, 1) if steps[0].is_cuda else torch._foreach_add_(steps, _ONE, alpha=1)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        parameters,
        gradients,
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


_ONE = torch.ones((), dtype=torch.float32, device="cpu")
