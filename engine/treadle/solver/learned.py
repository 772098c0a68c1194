"""Which rows of a problem the members have been trained on, so that none is evaluated as new."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.solver.samples import Samples


class LearnedRows:
    """One bit per row. A record holds while its data stays the same, or only gains rows."""

    def __init__(self, records: Mapping[str, dict[str, Any]] | None = None) -> None:
        #: By condition, in the form that checkpoints hold.
        self.records = dict(records or {})

    def mask(self, name: str, samples: Samples) -> Tensor:
        """For each row of the condition `name`, whether it has been trained on."""
        mask = torch.zeros(len(samples), dtype=torch.bool)
        record = self.records.get(name)
        if record is not None and (count := record["count"]) <= len(samples):
            if record["fingerprint"] == samples.fingerprint(count):
                bits = np.unpackbits(record["bits"].cpu().numpy(), count=count)
                mask[:count] = torch.from_numpy(bits)
        return mask

    def add(self, name: str, samples: Samples, rows: Tensor) -> None:
        mask = self.mask(name, samples).index_fill_(0, rows, True)
        self.records[name] = {
            "count": len(samples),
            "fingerprint": samples.fingerprint(len(samples)),
            "bits": torch.from_numpy(np.packbits(mask.numpy())),
        }
