"""The messages of `_protocol.py` as bytes."""

from __future__ import annotations

from collections.abc import Collection
from pickle import dumps, loads
from typing import Any, TypeVar

from ferrule.store._protocol import KINDS, Request

R = TypeVar("R")

_CODES = {kind: code for code, kind in enumerate(KINDS)}


def encode_request(
    session: int, released: Collection[int], request: Request[Any], number: int
) -> bytes:
    """The body of a call of `Controller.request`.

    `released` has the tickets that the client is done with. `number` is 0 unless the request
    `changes` something.
    """
    return dumps(((session, released, number, _CODES[type(request)], request.pack()), {}), 5)


def encode_release(session: int, released: Collection[int]) -> bytes:
    """The body of a call of `Controller.release`."""
    return dumps(((session, released), {}), 5)


def encode_reply(
    kind: type[Request[R]], outcome: R | Exception, freed: list[int], roster: int
) -> bytes:
    """`freed` has the segments that the client may have mapped, and that no longer exist.

    `roster` grows whenever a volume is added or restarted.
    """
    packed = outcome if isinstance(outcome, Exception) else kind.pack_reply(outcome)
    return dumps((packed, freed, roster), 5)


def decode_reply(request: Request[R], message: bytes) -> tuple[R | Exception, list[int], int]:
    """The reply or the error, the freed segments, and the roster's number."""
    packed, freed, roster = loads(message)
    return packed if isinstance(packed, Exception) else request.unpack_reply(packed), freed, roster
