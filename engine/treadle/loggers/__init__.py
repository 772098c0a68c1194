"""Where logged values are written."""

from treadle.loggers.base import Logger
from treadle.loggers.csv import CSVLogger
from treadle.loggers.tensorboard import TensorBoardLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger"]
