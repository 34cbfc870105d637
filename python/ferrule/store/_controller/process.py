"""What the controller knows of a client's process."""

from __future__ import annotations


class ClientProcess:
    def __init__(self, id: int, born: float, near: bool, job_host: str = "") -> None:
        self.id, self.job_host = id, job_host
        #: When the process started, on the controller's monotonic clock.
        self.born = born
        #: Whether it is on the controller's host. Only there does a lost connection prove a death.
        self.near = near
        self.alive = True
        #: The segments that it has been told of, and so may have mapped.
        self.segments: set[int] = set()
        #: Those of them that have since been freed. The next reply tells it to unmap them.
        self.freed: list[int] = []
