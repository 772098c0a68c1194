"""Numbered model versions, and which of them is the champion.

No record is ever changed. A version takes its number, and a champion its turn, by creating a file
that must not exist yet, so runs that finish together cannot overwrite each other.
"""

import itertools
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from treadle.errors import TreadleError
from treadle_flows.runs.store import Store
from treadle_tasks.data.made_files import sha256

FOLDER = "registry"
FILES = f"{FOLDER}/files"

MODEL = "model.ckpt"
REPORT = "report.html"
SNAPSHOT = "snapshot.tar.gz"
SAMPLES = "samples.npz"
CODE = "code.tar.gz"

_Record = TypeVar("_Record", bound=BaseModel)


def _now() -> datetime:
    return datetime.now(UTC)


class DamagedVersionError(TreadleError):
    """One of a version's files is gone, or is not what was stored."""


class Version(BaseModel):
    """A trained model, and how it came about."""

    version: int = 0
    created: datetime = Field(default_factory=_now)
    flow: str
    flow_run: str
    run: str
    """The first attempt of the flow run."""
    folder: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """Holds the version's files, which are stored before it has a number."""
    metrics: dict[str, Any]
    """On the test split."""
    parameters: dict[str, Any]
    data_hash: str
    inputs: str
    """A hash of all that `fit` read, but for weights taken from the champion."""
    model_sha256: str
    treadle: str
    commit: str | None = None
    experiment: str | None = None
    started_from: int | None = None
    source_pin: str | None = None
    data: dict[str, Any] | None = None
    """The columns, classes and number of rows."""
    sealed: bool = False
    """Whether its model has stored inputs to replay."""
    code_sha256: str | None = None
    """Of the archive with a user's own code and learnt files. Without one, the snapshot serves."""
    per_sample: bool = False
    """Whether a user's own Module gives values for each test sample."""

    @property
    def is_custom(self) -> bool:
        """Whether it is a user's own Module."""
        return bool(self.parameters.get("data", {}).get("recipe") == "custom")

    @property
    def test_size(self) -> int | None:
        """The number of test samples of a user's own DataModule, if it could be counted."""
        size: int | None = (self.data or {}).get("sizes", {}).get("test")
        return size

    def file(self, name: str) -> str:
        """The name in the store of one of the version's files."""
        return f"{FILES}/{self.folder}/{name}"

    def as_start(self) -> str:
        """Where a project has this model when a later one starts from its weights."""
        return f"models/version-{self.version}.ckpt"


class Reign(BaseModel):
    """One change of champion."""

    turn: int
    version: int
    reason: str
    since: datetime = Field(default_factory=_now)
    best: int | None = None
    """The earlier champion whose level candidates must keep as well, if it is not this one."""


class Decision(BaseModel):
    """What the gate said of a nightly run's version."""

    promoted: bool
    reason: str
    champion: int | None = None
    champion_is_broken: bool = False
    best: int | None = None
    """As in `Reign`, should the version be promoted."""
    comparisons: list[dict[str, Any]] = []


class _Fate(BaseModel):
    pruned: bool


class Registry:
    """The registry in one store."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def numbers(self) -> list[int]:
        """Every version's number, in order."""
        return self._numbers("versions")

    def version(self, number: int) -> Version:
        """One version."""
        if (record := self._record(Version, "versions", number)) is None:
            raise TreadleError(f"There is no version {number}. `treadle models` lists them.")
        return record

    def versions(self) -> list[Version]:
        """All versions, oldest first."""
        return list(self._records(Version, "versions").values())

    def latest(self) -> Version | None:
        """The newest version, if there is one."""
        numbers = self.numbers()
        return self.version(numbers[-1]) if numbers else None

    def add(self, version: Version, files: Mapping[str, Path]) -> Version:
        """Store the files and then the record, under the next free number."""
        for name, path in files.items():
            self.store.upload(path, version.file(name))
        for number in itertools.count(max(self.numbers(), default=0) + 1):
            version = version.model_copy(update={"version": number})
            if self.store.create(_name("versions", number), version.model_dump(mode="json")):
                break
        return version

    def reigns(self) -> list[Reign]:
        """Every change of champion, oldest first."""
        return list(self._records(Reign, "champions").values())

    def reign(self) -> Reign | None:
        """The present champion's, if there is one."""
        turns = self._numbers("champions")
        return self._record(Reign, "champions", turns[-1]) if turns else None

    def promote(
        self, number: int, reason: str, after: Reign | None, best: int | None = None
    ) -> bool:
        """Make a version the champion, unless the reign `after` has already been followed."""
        self.version(number)
        if not self.settle(number, pruned=False):
            raise self._gone(number)
        turn = after.turn + 1 if after else 1
        return self.begin(Reign(turn=turn, version=number, reason=reason, best=best))

    def begin(self, reign: Reign) -> bool:
        """Record a reign, unless another has taken its turn."""
        return self.store.create(_name("champions", reign.turn), reign.model_dump(mode="json"))

    def decide(self, number: int, decision: Decision) -> None:
        """Record the gate's decision."""
        self.store.write(_name("decisions", number), decision.model_dump(mode="json"))

    def decisions(self) -> dict[int, Decision]:
        """The gate's decisions, by the number of the version."""
        return self._records(Decision, "decisions")

    def fates(self) -> dict[int, bool]:
        """Whether a version is pruned, or else kept for good, for those that are settled."""
        return {number: fate.pruned for number, fate in self._records(_Fate, "fates").items()}

    def settle(self, number: int, pruned: bool) -> bool:
        """Promoting and pruning both claim this one file first, so only one of them can happen."""
        return self.store.create(_name("fates", number), _Fate(pruned=pruned).model_dump())

    def prune_refused(self, keep: int) -> list[int]:
        """Delete the files of all but the newest refused versions; returns their numbers."""
        settled = set(self._numbers("fates"))
        undecided = [number for number in self._numbers("decisions") if number not in settled]
        # A promoted version has its fate already, so these are the refused ones.
        pruned = [number for number in undecided[:-keep] if self.settle(number, pruned=True)]
        for number in pruned:
            self.store.remove_tree(f"{FILES}/{self.version(number).folder}")
        return pruned

    def fetch(self, version: Version, name: str, path: Path) -> None:
        """Copy one of a version's files out."""
        try:
            self.store.download(version.file(name), path)
        except FileNotFoundError:
            raise self._gone(version.version) from None

    def fetch_model(self, version: Version, folder: Path) -> Path:
        """The version's checkpoint."""
        return self.fetch_checked(version, MODEL, version.model_sha256, folder)

    def fetch_checked(self, version: Version, name: str, digest: str, folder: Path) -> Path:
        """One of a version's files, kept in a local folder and checked against its hash."""
        path = folder / f"{digest[:16]}{Path(name).suffix}"
        if not path.exists() or sha256(path) != digest:
            self.fetch(version, name, path)
            if sha256(path) != digest:
                path.unlink()
                raise DamagedVersionError(
                    f"{self.store.locate(version.file(name))} is damaged. Restore it from a "
                    "backup, or roll back with `treadle promote VERSION`."
                )
        return path

    def _gone(self, number: int) -> TreadleError:
        is_pruned = self.fates().get(number)
        cause = "was refused, and has been pruned" if is_pruned else "has lost a file"
        remedy = "Choose another from `treadle models`."
        return DamagedVersionError(f"Version {number} {cause}. {remedy}")

    def _numbers(self, kind: str) -> list[int]:
        stems = (Path(entry.name).stem for entry in self.store.entries(f"{FOLDER}/{kind}"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _record(self, form: type[_Record], kind: str, number: int) -> _Record | None:
        name = _name(kind, number)
        document = self.store.read(name)
        return None if document is None else self._check(form, name, document)

    def _records(self, form: type[_Record], kind: str) -> dict[int, _Record]:
        found = {
            Path(name).stem: one for name, one in self.store.read_all(f"{FOLDER}/{kind}").items()
        }
        return {
            int(stem): self._check(form, _name(kind, int(stem)), found[stem])
            for stem in sorted(filter(str.isdecimal, found), key=int)
        }

    def _check(self, form: type[_Record], name: str, document: dict[str, Any]) -> _Record:
        try:
            return form.model_validate(document)
        except ValidationError:
            raise self.store.damaged(name) from None


def _name(kind: str, number: int) -> str:
    return f"{FOLDER}/{kind}/{number:06d}.json"
