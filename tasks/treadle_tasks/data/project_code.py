"""Running the code of one project folder, in a process that may hold others of the same names."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from treadle_tasks.layout import CODE_ROOTS

# The working directory and the imported modules belong to the whole process.
_TURN = threading.RLock()


class ProjectCode:
    """The modules of the project at `home`, which are imported only while it is `running`."""

    def __init__(self, home: Path) -> None:
        self.home = home.resolve()
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Work in `home`, with its modules in place of those of the present folder."""
        with _TURN, contextlib.ExitStack() as undo:
            if (outer := Path.cwd()) != self.home:
                undo.callback(sys.modules.update, _take_modules(outer))
                undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
                undo.callback(lambda: self._modules.update(_take_modules(self.home)))
                undo.enter_context(contextlib.chdir(self.home))
                others = _roots(outer)
                sys.path[:] = _roots(self.home) + [one for one in sys.path if one not in others]
                sys.modules.update(self._modules)
            yield


def _roots(home: Path) -> list[str]:
    return [str(home / root) for root in CODE_ROOTS]


def imported_files(home: Path) -> list[str]:
    """The project's files that this process has imported, by whatever means."""
    files = (vars(sys.modules[name]).get("__file__") for name in _own_modules(home))
    paths = (Path(file) for file in files if file and file.endswith(".py"))
    return [path.relative_to(home).as_posix() for path in paths if path.is_relative_to(home)]


def _take_modules(home: Path) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in _own_modules(home)}


def _own_modules(home: Path) -> list[str]:
    """The modules that were found in a project. A virtual environment there is not part of it."""
    roots = _roots(home)

    def is_own(name: str) -> bool:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        own = {f"{root}{os.sep}{name}{ending}" for root in roots for ending in ("", ".py")}
        return not name.startswith("treadle") and not own.isdisjoint(places)

    packages = set(filter(is_own, [name for name in sys.modules if "." not in name]))
    return [name for name in sys.modules if name.partition(".")[0] in packages]
