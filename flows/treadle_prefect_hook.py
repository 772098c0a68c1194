"""Has Prefect's settings include the login for `treadle up`, in any program that imports Prefect.

A login in one of Prefect's settings files would go to whichever server the URL names, so the choice
takes code. The .pth file of this name imports this module whenever Python starts, which is why it
stands outside the packages and imports nothing until Prefect is imported.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: object = None
    ) -> "ModuleSpec | None":
        if name != "prefect.settings.models.root":
            return None
        from importlib.machinery import PathFinder

        try:
            from treadle_flows.scheduling.client_login import extend
        except ModuleNotFoundError:  # An editable install whose clone has moved or gone back.
            return None
        spec = PathFinder.find_spec(name, path)
        assert spec is not None and spec.loader is not None
        execute = spec.loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            execute(module)
            extend(module.Settings)

        vars(spec.loader)["exec_module"] = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
