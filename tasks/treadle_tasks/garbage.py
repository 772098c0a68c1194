"""Less garbage collection in processes that spend much of their lives importing."""

import atexit
import gc


def collect_rarely() -> None:
    """Searching the long-lived objects of torch, Prefect or DVC costs a fifth of a short job."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # The search on the way out is the longest.
