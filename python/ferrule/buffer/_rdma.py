"""The rdma backend's two ends."""

from ferrule._errors import UnavailableError
from ferrule._native.transfer import Transport


def serve() -> None:
    raise UnavailableError("this build has no verbs transport")


def transport() -> Transport:
    raise UnavailableError("this build has no verbs transport")
