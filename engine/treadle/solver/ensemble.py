"""The deep ensemble: several networks that learn the same problem independently."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from treadle.errors import CheckpointError, ConfigurationError
from treadle.module import Module
from treadle.solver.arguments import check_switches, is_whole
from treadle.solver.batches import Parts, ProblemBatches
from treadle.solver.fit_hooks import FitHooks
from treadle.solver.labels import labelled
from treadle.solver.learned import LearnedRows
from treadle.solver.losses import EnsembleLoss, LossFunction
from treadle.solver.members import compiled_wrappers, unwrapped_members
from treadle.solver.objective import Objective
from treadle.solver.optimizers import MemberOptimizers
from treadle.solver.problem import AbstractProblem, InputTargetCondition
from treadle.solver.recipes import ScalarWeighting, TorchOptimizer, TorchScheduler
from treadle.solver.samples import Samples
from treadle.solver.stacking.runner import InTurn
from treadle.solver.training import Training
from treadle.solver.variables import Variables, conditions_of

_CHECKPOINT_KEY = "solver"
_CHECKPOINT_VERSION = 1


class DeepEnsembleSupervisedSolver(Module):
    """Trains each of `models` on `problem`, exactly as it would be trained alone.

    `optimizers` and `schedulers` are one recipe for all members, or a list with one each. Members
    run as one stacked model where that is proven equal and is faster; `stack=False` forbids it,
    and `stack=True` stacks them at any size, or else fails with the reason.
    """

    accepted_conditions_types = InputTargetCondition

    def __init__(
        self,
        problem: AbstractProblem,
        models: Sequence[nn.Module],
        loss: LossFunction | None = None,
        optimizers: TorchOptimizer | Sequence[TorchOptimizer | None] | None = None,
        schedulers: TorchScheduler | Sequence[TorchScheduler | None] | None = None,
        weighting: ScalarWeighting | None = None,
        use_lt: bool = False,
        ensemble_dim: int = 0,
        *,
        stack: bool | None = None,
    ) -> None:
        super().__init__()
        check_switches(use_lt=use_lt, stack=stack)
        if not is_whole(ensemble_dim):
            raise ConfigurationError(f"ensemble_dim must be a whole number, not {ensemble_dim!r}.")
        if weighting is not None and not isinstance(weighting, ScalarWeighting):
            raise ConfigurationError(
                f"weighting must be a ScalarWeighting, as in ScalarWeighting({weighting!r})."
            )
        self.problem = problem
        self.use_lt = use_lt
        self.ensemble_dim = int(ensemble_dim)
        self.weighting = weighting or ScalarWeighting(1)
        #: How a `SolverTrainer` split the rows that the members have learned from.
        self.split_at_random: bool | None = None
        self.learned = LearnedRows()
        self.hparams.update(use_lt=use_lt, ensemble_dim=self.ensemble_dim)
        self._log_hparams = False
        # The bare members are what is registered, so that state dict keys never show wrappers.
        self._modules["models"] = nn.ModuleList(unwrapped_members(models))
        self._wrappers: tuple[nn.ModuleList, ...] = ()
        self._loss = EnsembleLoss(nn.MSELoss() if loss is None else loss)
        self._training = Training(
            MemberOptimizers(self.num_ensemble, optimizers, schedulers), stack
        )
        self._for_one_fit = FitHooks()
        self._samples: dict[str, Samples] = {}
        self.resolve_problem()

    @property
    def _registered(self) -> Any:
        return self._modules["models"]

    @property
    def members(self) -> list[nn.Module]:
        """The networks themselves, without any `torch.compile` wrapper."""
        return list(self._registered)

    @property
    def models(self) -> Any:
        """The members; after a run with `compile=True`, each in a `torch.compile` wrapper."""
        return self._wrappers[0] if self._wrappers else self._registered

    @property
    def num_ensemble(self) -> int:
        return len(self._registered)

    @property
    def loss(self) -> LossFunction:
        return self._loss.function

    @property
    def optimizers(self) -> Any:
        """Each member's recipe. It can also be called, as on any module, to get the optimizers."""
        return _CallableList(self._training.recipes.optimizers, super().optimizers)

    @property
    def schedulers(self) -> list[TorchScheduler | None]:
        return self._training.recipes.schedulers

    # Data.

    def resolve_problem(self) -> Mapping[str, Samples]:
        """Match labels and collate graphs, unless that has been done for these conditions."""
        conditions = conditions_of(self.problem)
        current = self._samples.keys() == conditions.keys() and all(
            self._samples[name].is_of(condition) for name, condition in conditions.items()
        )
        if not current:
            self._variables = variables = Variables(self.problem)
            self._samples = {name: Samples(name, c, variables) for name, c in conditions.items()}
            self._objective = Objective(self.weighting.resolve(conditions))
        return self._samples

    def batches(
        self, batch_size: int | None = None, rows: Any = None, shuffle: bool = False
    ) -> ProblemBatches:
        """A loader of the problem's data for an ordinary `Trainer`.

        `rows` selects samples by position; for several conditions it is a mapping by name.
        """
        return ProblemBatches(self.resolve_problem(), rows, batch_size, shuffle)

    def pairs(self, batch: Any) -> list[tuple[Any, Tensor]]:
        """The `(input, target)` of each condition in a batch. Any loader of such pairs will do."""
        if isinstance(batch, Parts):
            return batch.pairs
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ConfigurationError(
                f"A solver's batch must be an (input, target) pair, not a {type(batch).__name__}"
                f"{f' of {len(batch)}' if isinstance(batch, list | tuple) else ''}."
            )
        return [(batch[0], batch[1])]

    # Predicting.

    def forward(self, x: Any, ensemble_idx: int | None = None) -> Tensor:
        """The members' outputs along `ensemble_dim`, or the output of member `ensemble_idx`."""
        if ensemble_idx is not None:
            count = self.num_ensemble
            if not is_whole(ensemble_idx) or not -count <= ensemble_idx < count:
                raise ConfigurationError(
                    f"ensemble_idx={ensemble_idx!r} names no member: give a whole number from 0 "
                    f"to {count - 1}, or None for all."
                )
            return self._labelled(self._runner().member(ensemble_idx, self._plain(x)))
        outputs = self._runner()(self._plain(x))
        if not -outputs.ndim <= self.ensemble_dim < outputs.ndim:
            raise ConfigurationError(
                f"ensemble_dim={self.ensemble_dim} is no axis of the members' stacked outputs, "
                f"which have {outputs.ndim}: give a number from 0 to {outputs.ndim - 1}."
            )
        outputs = outputs.movedim(0, self.ensemble_dim)
        members_are_last = self.ensemble_dim in (-1, outputs.ndim - 1)
        return outputs if members_are_last else self._labelled(outputs)

    def mean_and_spread(self, x: Any) -> tuple[Tensor, Tensor]:
        """The mean of the members' outputs, and their sample standard deviation."""
        outputs = self._outputs(x)
        spread = outputs.std(0, correction=min(1, self.num_ensemble - 1))
        return self._labelled(outputs.mean(0)), self._labelled(spread)

    def predict_step(self, batch: Any) -> Any:
        """`forward` on a batch of inputs, or on the inputs of a batch of pairs."""
        if isinstance(batch, Parts):
            outputs = {n: self(x) for n, (x, _) in zip(batch.names, batch.pairs, strict=True)}
            return outputs if len(outputs) > 1 else outputs[batch.names[0]]
        return self(batch[0] if isinstance(batch, list | tuple) else batch)

    def _runner(self) -> InTurn:
        if self._training.runner is not None and self._run is not None and self._run.update:
            return self._training.runner
        return InTurn(self.members, self._variables)

    def _plain(self, x: Any) -> Any:
        return x if type(x) is Tensor else self._variables.plain_input(x)

    def _outputs(self, x: Any) -> Tensor:
        """Plain outputs with the members on axis 0."""
        if type(self).forward is DeepEnsembleSupervisedSolver.forward:
            return self._runner()(self._plain(x))
        return self._through_forward(x).movedim(self.ensemble_dim, 0)

    def _through_forward(self, x: Any) -> Tensor:
        """What a subclass's `forward` gives for labelled `x`, as a plain tensor."""
        outputs = self.forward(self._variables.relabel(self._plain(x)))
        plain: Tensor = self._variables.plain_output(outputs, "the output")
        return plain

    def _labelled(self, outputs: Tensor) -> Tensor:
        names = self._variables.outputs if self.use_lt else None
        fits = names is not None and outputs.shape[-1:] == (len(names),) and outputs.ndim > 1
        return labelled(outputs, names) if fits else outputs

    # Losses.

    def loss_data(self, input: Any, target: Tensor) -> Tensor:
        """The mean of the members' losses on one batch of one condition."""
        return self._loss.mean(*self._aligned(self._outputs(input), input, target))

    def member_losses(self, input: Any, target: Tensor) -> Tensor:
        """Each member's loss on one batch of one condition."""
        return self._loss.each(*self._aligned(self._outputs(input), input, target))

    def _aligned(self, outputs: Tensor, input: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        if type(target) is not Tensor:
            target = self._variables.plain_output(target, "the target")
        return self._loss.align(outputs, target, input)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        if (position := self._training.recipes.only_member) is not None:
            return self._loss_of_member(batch, position)
        # The sum of the members' losses gives each the gradient that it would have alone.
        return self._measure(batch, "train") * self.num_ensemble

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self._measure(batch, "val")

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self._measure(batch, "test")

    def _measure(self, batch: Any, stage: str) -> Tensor:
        """Log a batch's losses, and return the members' mean, weighted over its conditions."""
        pairs = self.pairs(batch)
        by_member = self._training.recipes.needs_member_losses and stage != "test"
        losses = [(self.member_losses if by_member else self.loss_data)(*pair) for pair in pairs]
        total, logged = self._objective.measure(batch, losses, stage, by_member)
        size = pairs[0][1].shape[0]
        for name, loss in logged.items():
            on_bar = name == f"{stage}_loss"
            self.log(name, loss, on_bar, on_step=False, on_epoch=True, batch_size=size)
        return total

    def _loss_of_member(self, batch: Any, position: int) -> Tensor:
        losses = []
        for input, target in self.pairs(batch):
            output = self._runner().member(position, self._plain(input))
            losses.append(self._loss.mean(*self._aligned(output[None], input, target)))
        return self._objective.total(batch, losses)

    # The run.

    def setup(self, stage: str | None = None) -> None:
        self.resolve_problem()
        if getattr(self.trainer, "compile", False) and not self._wrappers:
            self._wrappers = (compiled_wrappers(self.members),)

    def configure_optimizers(self) -> Any:
        training, run = self._training, self._run
        if run is not None:
            run.cleanup.callback(training.stop)
            run.cleanup.callback(self._for_one_fit.remove, self)
            training.start(self, DeepEnsembleSupervisedSolver, self._variables, self._samples)
            self._for_one_fit.install(self, training)
        validates = run is not None and training.recipes.needs_member_losses and run.validates
        return training.optimizers(self.members, self.trainer, validates)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = {
            "version": _CHECKPOINT_VERSION,
            "split_at_random": self.split_at_random,
            "learned_rows": dict(self.learned.records),
            "joint_optimizer": self._training.is_joint,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        weights = checkpoint.get("state_dict", {})
        for key in [key for key in weights if key.startswith("_pina_models.")]:  # PINA wrote it.
            weights[key.removeprefix("_pina_")] = weights.pop(key)
        own = checkpoint.get(_CHECKPOINT_KEY, {})
        if own.get("version", _CHECKPOINT_VERSION) > _CHECKPOINT_VERSION:
            raise CheckpointError(
                "A later release wrote this solver's checkpoint. Upgrade Treadle."
            )
        if own.get("split_at_random") is not None:
            self.split_at_random = own["split_at_random"]
        self.learned = LearnedRows(own.get("learned_rows"))
        if own and self.trainer is not None and self.trainer.state.fn == "fit":
            self._training.resume_from(checkpoint, joint=own["joint_optimizer"])

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        # The loss follows the solver's device and dtype, but is no part of its state dict.
        if isinstance(self.loss, nn.Module):
            self.loss._apply(fn)
        nn.Module._apply(self, fn, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self._for_one_fit.take_out_of(dict(super().__getstate__())), "_wrappers": ()}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has its own members and shares the data, which may be larger than memory."""
        twin = memo[id(self)] = object.__new__(type(self))
        for shared in (self.problem, *self._samples.values()):
            memo[id(shared)] = shared
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin


class _CallableList(list[Any]):
    def __init__(self, items: Sequence[Any], function: Any) -> None:
        super().__init__(items)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)
