"""The errors that the library raises."""


class PcietopoError(Exception):
    """Base of every error that pcietopo raises on purpose."""


class InputError(PcietopoError):
    """A file could not be read or understood, or belongs to another machine."""


class UsageError(PcietopoError):
    """An argument was wrong: an unknown GPU, example or assumption."""


class OutputError(PcietopoError):
    """A file could not be written or drawn."""
