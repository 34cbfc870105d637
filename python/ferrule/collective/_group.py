"""Setting a communicator up over its procs, and ending it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from queue import SimpleQueue
from typing import TypeVar

from ferrule._errors import (
    FerruleTimeoutError,
    FerruleTypeError,
    FerruleValueError,
    UnavailableError,
)
from ferrule._future import Future
from ferrule.actor import ActorError, ProcMesh, SupervisionError
from ferrule.collective._member import Member, Prepared
from ferrule.collective._rank import CollectiveError, CollectiveTimeoutError

T = TypeVar("T")


def one_by_one(meshes: Sequence[ProcMesh]) -> list[ProcMesh]:
    """Each proc as a mesh of its own, in the order of the ranks."""
    if not meshes or not all(isinstance(mesh, ProcMesh) for mesh in meshes):
        raise FerruleTypeError(
            f"A communicator spans one or more meshes from spawn_procs(), not {list(meshes)!r}."
        )
    procs = [mesh.flatten("rank").slice(rank=i) for mesh in meshes for i in range(len(mesh))]
    if len({proc.id for proc in procs}) < len(procs):
        raise FerruleValueError("A proc can be only one rank, but these meshes overlap.")
    return procs


def set_up(
    procs: Sequence[ProcMesh],
    members: Sequence[Member],
    gpus: Sequence[int | None],
    timeout: float | None,
) -> None:
    on_host: Counter[object] = Counter()
    asked = []
    for proc, member, gpu in zip(procs, members, gpus, strict=True):
        host = proc._only("A rank").host_id
        asked.append(member.prepare.call_one(gpu, on_host[host]))
        on_host[host] += 1
    try:
        prepared = _results(asked, timeout)
        _check_together(prepared)
        (at,) = _results([members[0].rendezvous.call_one()], timeout)
        joins = [
            member.join.call_one(at, rank, len(members), prepared[rank].gpu, timeout)
            for rank, member in enumerate(members)
        ]
        _await_all_or_a_failure(joins)
    except BaseException:
        for member in members:
            member.stop()
        raise


def _check_together(ranks: Sequence[Prepared]) -> None:
    """Refuses what NCCL would, with a reason that it would give only in its debug log."""
    versions = [each.nccl_version for each in ranks]
    if len(set(versions)) > 1:
        raise UnavailableError(
            f"Every rank needs the same NCCL, but in order they have {', '.join(versions)}. "
            "Install one version on every host, or set FERRULE_NCCL_LIBRARY."
        )
    first_on: dict[tuple[str, str], int] = {}
    for rank, each in enumerate(ranks):
        first = first_on.setdefault((each.host, each.pci_address), rank)
        if first != rank:
            raise UnavailableError(
                f"Ranks {first} and {rank} would both use the GPU at {each.pci_address}, which "
                "NCCL refuses. Each mesh counts its GPUs from 0, so for meshes that share a host "
                "pass gpus= with one GPU for each rank, or set CUDA_VISIBLE_DEVICES for each mesh."
            )


def abort_when_one_ends(procs: Sequence[ProcMesh], members: Sequence[Member]) -> None:
    """Within a host NCCL does not notice a dead peer, and would wait until the timeout."""
    ended_ranks: list[int] = []

    def watch(rank: int, proc: ProcMesh) -> None:
        def ended(_: object) -> None:
            ended_ranks.append(rank)
            if ended_ranks[0] == rank:
                for member in members:
                    member.abort.call_one(f"The proc of rank {rank} is gone.")

        proc.ended().add_done_callback(ended)

    for rank, proc in enumerate(procs):
        watch(rank, proc)


def close(members: Sequence[Member], drain: bool) -> None:
    """A rank's last send may still be on its way when its own kernel ends, and freeing the
    communicator would lose it. So none is freed until every rank is done."""
    why = "It was closed." if drain else "It was aborted."
    if drain:
        _wait_unless_dead([member.drain.call_one() for member in members])
    _wait_unless_dead([member.abort.call_one(why) for member in members])
    _wait_unless_dead([member.stop() for member in members])


def _wait_unless_dead(futures: Sequence[Future[None]]) -> None:
    for future in futures:
        try:
            future.get()
        except SupervisionError:
            continue


def _results(futures: Sequence[Future[T]], timeout: float | None) -> list[T]:
    return [_result(rank, future, timeout) for rank, future in enumerate(futures)]


def _result(rank: int, future: Future[T], timeout: float | None) -> T:
    try:
        return future.get(timeout)
    except FerruleTimeoutError:
        raise CollectiveTimeoutError(
            f"Rank {rank} did not load the driver and NCCL in {timeout} s. See procs.status()."
        ) from None
    except ActorError as error:
        cause = error.exception
        if isinstance(cause, CollectiveError):
            raise cause from None
        kind = UnavailableError if isinstance(cause, UnavailableError) else CollectiveError
        raise kind(f"Rank {rank} cannot join the communicator. {cause}") from None


def _await_all_or_a_failure(joins: Sequence[Future[None]]) -> None:
    """The ranks that a failed one leaves waiting must not hide its error."""
    finished: SimpleQueue[int] = SimpleQueue()

    def note(rank: int) -> None:
        joins[rank].add_done_callback(lambda _: finished.put(rank))

    for rank in range(len(joins)):
        note(rank)
    for _ in joins:
        rank = finished.get()
        _result(rank, joins[rank], None)
