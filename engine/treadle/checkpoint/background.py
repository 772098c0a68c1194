"""One thread behind the loop, kept between jobs: starting one can cost more than a small save.

A `ThreadPoolExecutor` would refuse the work of a fit that outlives the program's main thread.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

_Job = tuple[Callable[[], None], threading.Event]


class Background:
    """Runs jobs in order, until it is closed."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last_done: threading.Event | None = None
        self.error: BaseException | None = None
        """What a job raised. It is the owner's to clear."""

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    @property
    def is_calling(self) -> bool:
        return self._thread is threading.current_thread()

    def start(self, work: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="treadle-checkpoint")
            self._thread.start()
        self._last_done = threading.Event()
        self._jobs.put((work, self._last_done))

    def wait(self) -> None:
        if self._last_done is not None:
            self._last_done.wait()

    def close(self) -> None:
        """End the thread once its jobs are done."""
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join()
            self._thread = None

    def _serve(self) -> None:
        for work, done in iter(self._jobs.get, None):
            try:
                work()
            except BaseException as error:
                self.error = error
            del work  # It holds a copy of the state.
            done.set()
