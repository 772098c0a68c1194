"""Loaders as the loops see them: sources of batches that can start anywhere in a pass."""

from treadle.data.source import BatchSource, Pass, Shard

__all__ = ["BatchSource", "Pass", "Shard"]
