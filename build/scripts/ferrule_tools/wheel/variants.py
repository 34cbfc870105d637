"""Sends a job the way that its options ask: through nvcc, through torch's releases, or neither."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ferrule_tools.audit import Report
from ferrule_tools.cuda.build import check_kernels, choose_cuda, with_cuda
from ferrule_tools.errors import UsageError
from ferrule_tools.pytorch.build import TorchBuilder
from ferrule_tools.wheel import gate
from ferrule_tools.wheel.compile import compile_wheel
from ferrule_tools.wheel.workspace import Job


@dataclass(frozen=True)
class Compiled:
    """A finished wheel that has not been through the gate.

    Attributes:
        wheel: In the cache.
        builds: The wheels that the project's backend made for it, each beside its logs.
        check: Runs the gate, and returns the audit.
    """

    wheel: Path
    builds: list[Path]
    check: Callable[[], Report]


def for_backend(job: Job) -> Job:
    """The job with what its backend needs in order to run at all, as for an sdist."""
    if job.options.torch is not None:
        builder = TorchBuilder(job)
        return builder.job_for(builder.wheels[0])
    return job if job.options.cuda is None else with_cuda(job, choose_cuda(job, job.options.cuda))


def compile_job(job: Job) -> Compiled:
    options = job.options
    if options.cuda_arch is not None and options.cuda is None:
        raise UsageError("--cuda-arch was given without --cuda.", "Add one, as in `--cuda 12.9`.")
    if options.torch is not None:
        builder = TorchBuilder(job)
        builds = builder.build_all()
        wheel = builder.merge(builds)
        return Compiled(wheel, [each.wheel for each in builds], partial(builder.check, wheel))
    if options.cuda is None:
        wheel = compile_wheel(job)
    else:
        cuda = choose_cuda(job, options.cuda)
        wheel = compile_wheel(with_cuda(job, cuda))
        check_kernels(wheel, cuda, job.project.name)
    check = partial(gate.check, wheel, job.target, job.series, options, job.project.origin)
    return Compiled(wheel, [wheel], check)
