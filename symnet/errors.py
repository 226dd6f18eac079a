"""The errors that a user's mistake or a diverged run raises."""


class SymnetError(Exception):
    """Base of every error raised for a user's mistake or a diverged run."""


class ShapeError(SymnetError, ValueError):
    """Shapes that do not fit."""


class DataError(SymnetError, ValueError):
    """Data that the model cannot take."""


class IndexRangeError(DataError):
    """An index outside the axis that it selects from."""


class DivergedError(SymnetError, ArithmeticError):
    """A loss, gradient or parameter that is no longer finite."""


class IntegerOverflowError(SymnetError, OverflowError):
    """An integer that is needed exactly, and does not fit in the model's integer type."""


class VerificationError(SymnetError, ValueError):
    """A malformed graph: a fault in a file, or in a compiler pass."""


class FormatError(SymnetError, ValueError):
    """A file that is not a model that this version of symnet can trust: truncated, altered, foreign or newer."""


class DiskError(SymnetError, OSError):
    """A file that the system would not read or write."""


class MissingFileError(DiskError, FileNotFoundError):
    """A file, or a folder to write in, that does not exist."""
