"""Errors meant for users: each message names the cause and the remedy."""


class TreadleError(Exception):
    """Base of the errors that the command line prints without a traceback."""


class ConfigurationError(TreadleError, ValueError):
    """An argument, hook or loader cannot be used as given."""


class CheckpointError(TreadleError, RuntimeError):
    """A checkpoint cannot be read or written."""


class NonFiniteError(TreadleError, FloatingPointError):
    """The loss or the weights became NaN or infinite."""


class RankError(TreadleError, RuntimeError):
    """Another rank of the run failed."""


class UnsupportedArgumentError(ConfigurationError, TypeError):
    """An argument that Treadle does not have; a `TypeError`, as Python's own would be."""
