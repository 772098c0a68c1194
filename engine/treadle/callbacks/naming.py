"""A checkpoint's file name, from a template such as `{epoch}-{val_loss:.2f}`."""

import math
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.loops.run import Run

_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")


def filled_name(template: str, run: "Run", with_names: bool) -> str:
    """A file name, with the logged values that its fields ask for. Every rank calls this."""
    names = {match[1] for match in _FIELD.finditer(template)} & run.metrics.latest.keys()
    values = run.metrics.merged({name: run.metrics.latest[name] for name in sorted(names)})
    values.update(epoch=run.progress.last_epoch, step=run.progress.global_step)

    def filled(field: re.Match[str]) -> str:
        value, form = values.get(field[1], math.nan), field[2] or ""
        text = format(int(value) if form.endswith("d") and value == value else value, form)
        return f"{field[1]}={text}" if with_names else text

    return _FIELD.sub(filled, template)
