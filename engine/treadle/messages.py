"""What the engine tells the user: the `treadle` logger, printed unless the program does so."""

import logging
import sys


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        streams = (getattr(handler, "stream", None) for handler in logging.root.handlers)
        if logger.propagate and any(stream in (sys.stdout, sys.stderr) for stream in streams):
            return
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        print(self.format(record), file=stream, flush=True)


logger = logging.getLogger("treadle")
logger.addHandler(_Console())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def table(header: list[str], rows: list[list[str]], *, text_columns: int = 1) -> str:
    """Aligned columns: the first `text_columns` to the left, the rest to the right."""
    widths = [max(len(cell) for cell in column) for column in zip(header, *rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in [header, ["-" * width for width in widths], *rows]
    ]
    return "\n".join(lines)


def results_table(fn: str, results: list[dict[str, float]]) -> str:
    columns = [{key.partition("/dataloader_idx_")[0]: v for key, v in r.items()} for r in results]
    names = sorted({name for column in columns for name in column})
    rows = [[name, *(f"{c[name]:.6g}" if name in c else "" for c in columns)] for name in names]
    header = [f"{fn.capitalize()} metric", *(f"DataLoader {n}" for n in range(len(results)))]
    return table(header, rows)
