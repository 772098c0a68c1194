"""Callbacks that come with the engine."""

from treadle.callbacks.base import Callback
from treadle.callbacks.early_stopping import EarlyStopping
from treadle.callbacks.lr_monitor import LearningRateMonitor
from treadle.callbacks.model_checkpoint import ModelCheckpoint
from treadle.callbacks.model_summary import ModelSummary
from treadle.callbacks.progress import ProgressBar
from treadle.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging

__all__ = [
    "Callback",
    "EMAWeightAveraging",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "WeightAveraging",
]
