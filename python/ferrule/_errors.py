"""The errors that every layer shares. Each is also the builtin that a user would catch."""


class FerruleError(Exception):
    """The base of every error that Ferrule raises."""


class FerruleTimeoutError(FerruleError, TimeoutError):
    """A wait ran out."""


class FerruleValueError(FerruleError, ValueError):
    """An argument or a setting has a value that cannot be used."""


class FerruleTypeError(FerruleError, TypeError):
    """An argument is of a kind that cannot be used."""


class UnavailableError(FerruleError, RuntimeError):
    """A driver, library or device that the call needs is missing."""
