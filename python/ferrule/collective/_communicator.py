"""The handle of a communicator, and its operations."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule import _torch
from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._future import Future, resolved
from ferrule._native import tensor as bridge
from ferrule._native.devices import Call
from ferrule._native.tensor import View
from ferrule._threads import in_thread
from ferrule._torch.tensors import mark_written
from ferrule.actor import ProcMesh, this_proc
from ferrule.collective import _group
from ferrule.collective._member import Member, ranks
from ferrule.collective._rank import CollectiveError, Rank

_TIMEOUT = 600.0


class Communicator:
    """NCCL over some procs. Get one from `create`; the handle travels by pickle.

    Each proc is one rank, and every rank must make the same calls in the same order. An operation
    is queued on the caller's current CUDA stream, so later work on that stream sees its result. A
    list of tensors moves as one operation. As a context manager, it closes at the end.

    Example:
        with Communicator.create(trainers, servers).get() as group:
            ranks.sync.call(group).get()    # there: group.broadcast(weights, root=0).get()
    """

    def __init__(self, name: str, members: Sequence[Member]) -> None:
        """Use `create`."""
        self._name, self._members = name, members

    @classmethod
    def create(
        cls, *meshes: ProcMesh, gpus: Sequence[int] | None = None, timeout: float | None = _TIMEOUT
    ) -> Future[Communicator]:
        """Joins procs into a communicator.

        Args:
            *meshes: The procs, which take their ranks in this order.
            gpus: Each rank's GPU, as its proc numbers them. By default the only one it sees, or
                else its place along "gpus", or else its place among the ranks of its host.
            timeout: Seconds for each step of the set-up, or `None` for no limit.

        Returns:
            A future of the communicator.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or meshes that overlap.
            ferrule.UnavailableError: A rank lacks the driver, NCCL or a GPU of its own, or NCCL's
                versions differ.
            CollectiveError: A rank could not join; `CollectiveTimeoutError` if time ran out.
        """
        procs = _group.one_by_one(meshes)
        _check_timeout(timeout)
        if gpus is not None and not (
            isinstance(gpus, (list, tuple, range))
            and len(gpus) == len(procs)
            and all(isinstance(gpu, int) and gpu >= 0 for gpu in gpus)
        ):
            raise FerruleValueError(
                f"gpus needs one GPU's number for each of the {len(procs)} ranks, not {gpus!r}."
            )
        name = os.urandom(8).hex()
        members = [proc.spawn("communicator", Member, name) for proc in procs]

        def set_up() -> Communicator:
            _group.set_up(procs, members, gpus or [None] * len(procs), timeout)
            _group.abort_when_one_ends(procs, members)
            return cls(name, members)

        return in_thread("communicator", set_up)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._members)

    @property
    def rank(self) -> int:
        """This proc's rank."""
        return self._here().rank

    @property
    def device(self) -> str:
        """Where this proc's tensors must be, such as "cuda:1"."""
        return f"cuda:{self._here().gpu}"

    def broadcast(
        self, tensors: Any, root: int = 0, timeout: float | None = _TIMEOUT
    ) -> Future[None]:
        """Overwrites every rank's tensors with those of one rank.

        Args:
            tensors: A contiguous CUDA tensor, or a list of them.
            root: The rank whose values are sent.
            timeout: Seconds after which the operation fails and the communicator ends, or `None`.

        Returns:
            A future that is done when the GPU has finished the operation.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or a tensor on another device.
            CollectiveError: The communicator has failed or is closed, or this proc is not a rank.
            CollectiveTimeoutError: The time ran out.
        """
        views, root = self._views(tensors), self._peer(root, "root")
        calls = [Call.broadcast(view, root) for view in views]
        written = [] if root == self.rank else views
        return self._start("broadcast", calls, views, written, timeout)

    def all_reduce(
        self, tensors: Any, op: str = "sum", timeout: float | None = _TIMEOUT
    ) -> Future[None]:
        """Overwrites tensors with their reduction over all ranks.

        Args:
            tensors: A contiguous CUDA tensor, or a list of them.
            op: "sum", "prod", "max", "min" or "avg".
            timeout: Seconds after which the operation fails and the communicator ends, or `None`.

        Returns:
            A future that is done when the GPU has finished the operation.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or a tensor on another device.
            CollectiveError: The communicator has failed or is closed, or this proc is not a rank.
            CollectiveTimeoutError: The time ran out.
        """
        views = self._views(tensors)
        calls = [Call.all_reduce(view, str(op)) for view in views]
        return self._start("all_reduce", calls, views, views, timeout)

    def all_gather(
        self, output: Any, tensor: Any, timeout: float | None = _TIMEOUT
    ) -> Future[None]:
        """Gives every rank all ranks' tensors, one after another.

        Args:
            output: The tensor to fill, with `size` times the elements of `tensor`.
            tensor: This rank's part.
            timeout: Seconds after which the operation fails and the communicator ends, or `None`.

        Returns:
            A future that is done when the GPU has finished the operation.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or a tensor on another device.
            CollectiveError: The communicator has failed or is closed, or this proc is not a rank.
            CollectiveTimeoutError: The time ran out.
        """
        into, source = views = self._views([output, tensor])
        if into.dtype != source.dtype or into.nbytes != self.size * source.nbytes:
            raise FerruleValueError(
                f"all_gather over {self.size} ranks cannot put {source.dtype} of shape "
                f"{source.shape} into {into.dtype} of shape {into.shape}. The output needs the "
                f"same dtype and {self.size} times the elements."
            )
        at = source.address - into.address
        if -source.nbytes < at < into.nbytes and at != self.rank * source.nbytes:
            raise FerruleValueError(
                "all_gather's tensor may overlap its output only as this rank's own part of it. "
                "Pass tensor.clone()."
            )
        return self._start("all_gather", [Call.all_gather(into, source)], views, [into], timeout)

    def send(self, tensors: Any, to: int, timeout: float | None = _TIMEOUT) -> Future[None]:
        """Sends to a rank that calls `receive`. Two ranks that both send first need `exchange`.

        Args:
            tensors: A contiguous CUDA tensor, or a list of them.
            to: The receiving rank.
            timeout: Seconds after which the operation fails and the communicator ends, or `None`.

        Returns:
            A future that is done when the GPU has finished the operation.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or a tensor on another device.
            CollectiveError: The communicator has failed or is closed, or this proc is not a rank.
            CollectiveTimeoutError: The time ran out.
        """
        return self._exchange("send", {to: tensors}, {}, timeout)

    def receive(self, tensors: Any, source: int, timeout: float | None = _TIMEOUT) -> Future[None]:
        """Fills tensors with what a rank sends.

        Args:
            tensors: A contiguous CUDA tensor, or a list of them.
            source: The sending rank.
            timeout: Seconds after which the operation fails and the communicator ends, or `None`.

        Returns:
            A future that is done when the GPU has finished the operation.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or a tensor on another device.
            CollectiveError: The communicator has failed or is closed, or this proc is not a rank.
            CollectiveTimeoutError: The time ran out.
        """
        return self._exchange("receive", {}, {source: tensors}, timeout)

    def exchange(
        self, send: Mapping[int, Any], receive: Mapping[int, Any], timeout: float | None = _TIMEOUT
    ) -> Future[None]:
        """Sends and receives all at once, as a ring or a swap needs.

        Args:
            send: The tensor or list to send, by peer's rank.
            receive: The tensor or list to fill, by peer's rank.
            timeout: Seconds after which the operation fails and the communicator ends, or `None`.

        Returns:
            A future that is done when the GPU has finished the operation.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or a tensor on another device.
            CollectiveError: The communicator has failed or is closed, or this proc is not a rank.
            CollectiveTimeoutError: The time ran out.
        """
        return self._exchange("exchange", send, receive, timeout)

    def close(self) -> Future[None]:
        """Waits for what every rank has started, and frees all ranks. One holder calls it.

        Returns:
            A future that is done once every living rank is freed.
        """
        return in_thread("communicator", lambda: _group.close(self._members, drain=True))

    def abort(self) -> Future[None]:
        """Like `close`, but what the ranks have started fails with `CollectiveError`.

        Returns:
            A future that is done once every living rank is freed.
        """
        return in_thread("communicator", lambda: _group.close(self._members, drain=False))

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        (self.abort() if error else self.close()).get()

    def __repr__(self) -> str:
        return f"<Communicator of {self.size} ranks>"

    def _here(self) -> Rank:
        rank = ranks.get((self._name, this_proc().id))
        if rank is None:
            raise CollectiveError(
                "This process is not a rank of the communicator, or that has been closed. Use it "
                "from actors on the procs that it was created over."
            )
        return rank

    def _peer(self, rank: int, what: str) -> int:
        if not isinstance(rank, int) or not 0 <= rank < self.size:
            raise FerruleValueError(f"{what} is a rank from 0 to {self.size - 1}, not {rank!r}.")
        return rank

    def _views(self, tensors: Any) -> list[View]:
        views, device = [], self.device
        for tensor in tensors if isinstance(tensors, (list, tuple)) else [tensors]:
            if not bridge.is_tensor(tensor):
                raise FerruleTypeError(
                    f"NCCL moves CUDA tensors, not {type(tensor).__name__}. For the host's memory "
                    "use ferrule.buffer."
                )
            view = bridge.describe(tensor)
            if f"{view.device}:{view.device_index}" != device or _torch.is_rocm():
                raise FerruleValueError(
                    f"The tensor is on {tensor.device}, but this rank uses NVIDIA's {device}. Pass "
                    "tensor.to(communicator.device), or choose with Communicator.create(gpus=)."
                )
            if not view.contiguous:
                raise FerruleValueError(
                    f"NCCL needs one contiguous block, but the tensor has shape {view.shape} and "
                    f"strides {view.strides} in bytes. Pass tensor.contiguous()."
                )
            views.append(view)
        return views

    def _exchange(
        self, name: str, send: Mapping[int, Any], receive: Mapping[int, Any], timeout: float | None
    ) -> Future[None]:
        calls, views, with_itself = [], [], []
        for make, by_peer in ((Call.send, send), (Call.receive, receive)):
            parts = {self._peer(p, "The peer"): self._views(ts) for p, ts in by_peer.items()}
            calls += [make(view, peer) for peer, some in parts.items() for view in some]
            views += [view for some in parts.values() for view in some]
            with_itself.append([view.nbytes for view in parts.get(self.rank, [])])
        if with_itself[0] != with_itself[1]:
            raise FerruleValueError(
                f"Rank {self.rank} can send to itself only in an exchange() that receives the same "
                "sizes from itself."
            )
        received = [view for some in parts.values() for view in some]
        return self._start(name, calls, views, received, timeout)

    def _start(
        self,
        name: str,
        calls: Sequence[Call],
        views: Sequence[View],
        written: Sequence[View],
        timeout: float | None,
    ) -> Future[None]:
        _check_timeout(timeout)
        if not calls:
            return resolved(None)
        rank = self._here()
        mark_written([view.obj for view in written])
        return rank.start(name, calls, views, _torch.current_stream(rank.gpu), timeout)


def _check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
        raise FerruleValueError(f"timeout must be seconds above 0, or None, not {timeout!r}.")
