from ferrule._errors import FerruleError


class AllocationError(FerruleError, RuntimeError):
    """Hosts or procs could not be had. Whatever had been taken is released."""
