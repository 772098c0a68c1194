"""SIGTERM and Ctrl-C, held back until the loop can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType
from typing import Any, NoReturn

# How long a validation may go on after a signal. Schedulers commonly kill 30 s after it.
VALIDATION_GRACE_SECONDS = 5.0


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    @contextmanager
    def held_back(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) is not None:  # Else not Python's to restore.
                    self._previous[number] = signal.signal(number, self._note)
        try:
            yield
        finally:
            for restored, handler in self._previous.items():
                signal.signal(restored, handler)

    def overdue(self) -> bool:
        return monotonic() > self._received_at + VALIDATION_GRACE_SECONDS

    def deliver(self, number: int) -> NoReturn:
        """End the run as the signal would have, after the program's own handler."""
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._received_at = number, monotonic()
        elif number == signal.SIGINT and monotonic() > self._received_at + 0.5:
            # A second Ctrl-C does not wait. One that comes at once is a launcher passing it on.
            raise KeyboardInterrupt
