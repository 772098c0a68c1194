"""`SolverTrainer`: a `Trainer` that splits and batches a solver's problem itself."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from treadle.datamodule import DataModule
from treadle.errors import ConfigurationError
from treadle.messages import logger
from treadle.solver.arguments import check_switches
from treadle.solver.batches import ProblemBatches, check_batch_size
from treadle.solver.ensemble import DeepEnsembleSupervisedSolver
from treadle.solver.samples import Samples
from treadle.solver.splits import Shares, split_rows
from treadle.trainer import Trainer

_SPLITS = ("train", "val", "test")


class ProblemData(DataModule):
    """The training, validation and test rows of a solver's problem."""

    def __init__(
        self,
        solver: DeepEnsembleSupervisedSolver,
        shares: Shares,
        batch_size: int | None,
        shuffle: bool,
    ) -> None:
        shares.check()
        check_batch_size(batch_size)
        self._solver = solver
        self._shares = shares
        self._batch_size = batch_size
        self._shuffle = shuffle
        for name, samples in solver.resolve_problem().items():
            shares.sizes(len(samples), name)
        if not shares.val_size:
            self.val_dataloader = None  # type: ignore[assignment,method-assign]

    @property
    def _at_random(self) -> bool:
        # Members that have learned keep their split, so that no later trainer tests on their rows.
        earlier = self._solver.split_at_random
        return self._shuffle if earlier is None else earlier

    def rows(self, split: str) -> dict[str, Tensor]:
        """Each condition's rows in `split`, which is "train", "val" or "test"."""
        if split not in _SPLITS:
            raise ConfigurationError(f"The split must be one of {_SPLITS}, not {split!r}.")
        chosen = {}
        for name, samples in self._solver.resolve_problem().items():
            sizes = self._shares.sizes(len(samples), name)
            rows = split_rows(sizes, self._at_random)[_SPLITS.index(split)]
            chosen[name] = rows if split == "train" else self._unseen(split, name, samples, rows)
        return chosen

    def _unseen(self, split: str, name: str, samples: Samples, rows: Tensor) -> Tensor:
        """`rows`, less those that an earlier fit with other shares has trained on."""
        unseen = rows[~self._solver.learned.mask(name, samples)[rows]]
        if len(unseen) == len(rows):
            return rows
        finding = (
            f"The solver has been trained on {len(rows) - len(unseen)} of the {len(rows)} {split} "
            f"rows of condition {name!r}"
        )
        if len(rows) == len(samples):
            self._warn(f"{finding}. They count, because {split}_size=1 asks for every row.")
            return rows
        if not len(unseen):
            raise ConfigurationError(
                f"{finding}. Hold rows back from the first fit on, or measure the loss on every "
                f"row with train_size=0, {split}_size=1."
            )
        self._warn(f"{finding}, so only the other {len(unseen)} are used.")
        return unseen

    def _warn(self, message: str) -> None:
        if self.trainer is None or self.trainer.is_global_zero:
            logger.warning(message)

    def _loader(self, split: str, shuffle: bool = False) -> ProblemBatches:
        if not self._shares[_SPLITS.index(split)]:
            raise ConfigurationError(
                f"There are no {split} samples, because {split}_size is 0. "
                "Give the SolverTrainer a share above 0."
            )
        return self._solver.batches(self._batch_size, self.rows(split), shuffle)

    def train_dataloader(self) -> ProblemBatches:
        loader = self._loader("train", self._shuffle)
        self._solver.split_at_random = self._at_random
        return loader

    def val_dataloader(self) -> ProblemBatches:
        return self._loader("val")

    def test_dataloader(self) -> ProblemBatches:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        """Every row in order. Conditions have a loader each, so that none starts over."""
        conditions = self._solver.resolve_problem().items()
        loaders = [ProblemBatches({n: s}, None, self._batch_size, False) for n, s in conditions]
        return loaders if len(loaders) > 1 else loaders[0]


class SolverTrainer(Trainer):
    """Splits each condition by the three shares, at random unless `shuffle=False`.

    `batch_size` is per condition, and None is one full batch. Other arguments are `Trainer`'s.
    Batches are cut from tensors in the training process, so the loader options `num_workers`,
    `pin_memory` and `automatic_batching`, which cannot change a result, have nothing to do.
    """

    def __init__(
        self,
        solver: DeepEnsembleSupervisedSolver,
        batch_size: int | None = None,
        train_size: float = 1.0,
        val_size: float = 0.0,
        test_size: float = 0.0,
        shuffle: bool | None = True,
        compile: bool | None = False,
        *,
        repeat: bool | None = None,
        num_workers: int | None = None,
        pin_memory: bool | None = None,
        automatic_batching: bool | None = None,
        **trainer_arguments: Any,
    ) -> None:
        if not isinstance(solver, DeepEnsembleSupervisedSolver):
            raise ConfigurationError(
                f"solver must be a solver, not a {type(solver).__name__}. "
                "Train any other module with treadle.Trainer."
            )
        if repeat is False and len(solver.problem.conditions) > 1:
            raise ConfigurationError(
                "repeat=False is not supported: each step has a batch of every condition, so "
                "shorter ones start over within an epoch."
            )
        check_switches(shuffle=shuffle, compile=compile, repeat=repeat)
        shares = Shares(train_size, val_size, test_size)
        self.solver = solver
        self.batch_size = batch_size
        self.data_module = ProblemData(solver, shares, batch_size, shuffle is None or bool(shuffle))
        super().__init__(compile=bool(compile), **trainer_arguments)

    def train(self, ckpt_path: Any = None) -> None:
        """Fit the solver to the training rows, validating on the validation rows."""
        self.fit(self.solver, datamodule=self.data_module, ckpt_path=ckpt_path)

    def validate(self, model: Any = None, *args: Any, **options: Any) -> Any:
        """The losses on the validation rows, of the present weights or those of `ckpt_path`."""
        return super().validate(model or self.solver, *args, **self._with_data(args, options))

    def test(self, model: Any = None, *args: Any, **options: Any) -> Any:
        """The losses on the test rows, of the present weights or those of `ckpt_path`."""
        return super().test(model or self.solver, *args, **self._with_data(args, options))

    def predict(self, model: Any = None, *args: Any, **options: Any) -> Any:
        """Each batch's outputs, by default for all rows of the problem, in their order."""
        return super().predict(model or self.solver, *args, **self._with_data(args, options))

    def _with_data(self, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        has_data = args or options.keys() & {"dataloaders", "datamodule"}
        return options if has_data else {**options, "datamodule": self.data_module}
