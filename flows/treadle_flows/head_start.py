"""The stages of `treadle run`. They begin at once, while Prefect takes seconds to start."""

import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from treadle_tasks import layout
from treadle_tasks.orchestration.driver import ERROR_PREFIX, Dvc


class HeadStart:
    """Refreshes the project and reproduces each stage, printing their output as it comes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.has_shown_error = False
        # Each step gives its lines, and then None or its error.
        self._events: queue.SimpleQueue[str | Exception | None] = queue.SimpleQueue()
        self._dvc = Dvc(root, self._tell)
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def start(self) -> None:
        """Begin the work."""
        self._thread.start()

    def follow_step(self, log: Callable[[str], None]) -> None:
        """Log the next step from its first line, and return or raise as it does."""
        try:
            while isinstance(event := self._events.get(), str):
                log(event)
        except BaseException:
            self._close()  # Whoever handles a cancellation finds the stage saved and gone.
            raise
        if event is not None:
            raise event

    def _work(self) -> None:
        try:
            for note in self._dvc.call("refresh"):
                self._tell(note)
            self._events.put(None)
            for stage in layout.STAGES:
                self._dvc.call("reproduce_upstream", stage=stage)
                self._dvc.call("reproduce", stage=stage)
                self._events.put(None)
        except Exception as error:
            self._events.put(error)

    def _tell(self, line: str) -> None:
        self.has_shown_error |= line.startswith(ERROR_PREFIX)
        self._events.put(line)
        print(line, flush=True)

    def _close(self) -> None:
        self._dvc.hang_up()
        if self._thread.is_alive():
            self._thread.join()
        self._dvc.close()
