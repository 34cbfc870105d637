"""Hosts from Slurm: one job, and one step of it on each node."""

from __future__ import annotations

import math
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ferrule._errors import AllocationError, FerruleValueError
from ferrule._messaging import HOST_TIMEOUT
from ferrule._text import printable, with_output
from ferrule.alloc._remote import Launcher, Reservation, node_count, python_program, string_list

#: The batch script holds the nodes. It ends once no step has run for two looks in a row, which
#: frees them even if the client's host is lost. A controller that does not answer proves nothing.
_HOLD = """#!/bin/sh
idle=0
while [ $idle -lt 2 ] && sleep "$1"; do
    steps=$(squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format=%i) || continue
    case $steps in *.[0-9]*) idle=0 ;; *) idle=$((idle + 1)) ;; esac
done
"""
#: Cancels the job as soon as its input ends, as it does when the client is killed.
_GUARD = 'read -r _; exec scancel "$1"'
#: The states in squeue(1) from which a job may yet run.
_WAITING = (
    *("PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"),
    *("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
)
#: Variables that Slurm's commands are given.
#: The other SLURM_ variables describe the job or step that the client is in, and srun would take
#: them for options.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "FERRULE_HOST_CACHE")
#: Variables that are dropped too.
#: They would give a host only one task's CPUs, make sbatch wait for the job's end, or make it many.
_DROPPED = ("SRUN_CPUS_PER_TASK", "SBATCH_WAIT", "SBATCH_ARRAY_INX")
_MAX_SILENT_POLLS = 10
#: In `scontrol --details show job`: nodes that have the same, and their generic resources.
_NODE_DETAILS = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", re.MULTILINE)
#: Options of srun by which the user chooses a step's GPUs.
_CHOOSES_GRES = re.compile(r"--gres(=|$)|--gpus|--tres-per-task|--ntasks-per-gpu|-G")


class Slurm(Launcher):
    """Hosts from Slurm: nodes of the allocation that this process is in, or of a new job.

    Args:
        nodes: How many. In an allocation, by default all.
        python: The nodes' interpreter.
        sbatch_args: Passed to `sbatch` as they are.
        srun_args: Passed to `srun` as they are.
        submit: Whether to submit a job even from inside an allocation.
        **options: Options of `sbatch`: `gpus_per_node=8` is `--gpus-per-node=8`.

    Raises:
        TypeError: `sbatch_args` or `srun_args` is no list of strings.
        ValueError: `nodes` is no count, or is missing outside an allocation.
    """

    def __init__(
        self,
        nodes: int | None = None,
        *,
        python: str | os.PathLike[str] = "python3",
        sbatch_args: Iterable[str] = (),
        srun_args: Iterable[str] = (),
        submit: bool = False,
        **options: str | int | bool | None,
    ) -> None:
        self.python, self.srun_args = python_program(python), string_list("srun_args", srun_args)
        self.sbatch_args = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
            if value is not None and value is not False
        ] + string_list("sbatch_args", sbatch_args)
        self.job = "" if submit else os.environ.get("SLURM_JOB_ID", "")
        held = os.environ.get("SLURM_JOB_NUM_NODES", "") if self.job else ""
        if nodes is None and not held.isdecimal():
            raise FerruleValueError("Outside a Slurm allocation, say how many: Slurm(nodes=2).")
        self.size = node_count(int(held) if nodes is None else nodes)

    def reserve(self) -> Reservation:
        return _SlurmJob(self)


def _count_gres(allocated: str) -> Counter[str]:
    """Turns "gpu:a100:2(IDX:0,3),nic(CNT:1)" into {"gpu": 2, "nic": 1}.

    Types are left out, since a step may name only those that the job asked for by name.
    """
    counted = re.sub(r"\(CNT:(\w+)\)", r":\1", allocated)
    totals: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", counted).split(","):
        if found := re.fullmatch(r"([^:]+):(?:.*:)?(\d+)([KMGTP]?)", entry):
            totals[found[1]] += int(found[2]) << 10 * " KMGTP".index(found[3] or " ")
    return +totals


def _gres_options(held: Counter[str], uneven: bool) -> tuple[str, ...]:
    """Options of srun that ask for all that one node holds.

    Slurm refuses a `--gres` above the job's fewest GPUs on any node, so uneven jobs need `--gpus`.
    Others keep `--gres`, which alone works without the cons_tres plugin.
    """
    listed = ",".join(f"{name}:{n}" for name, n in held.items() if not (uneven and name == "gpu"))
    return (f"--gpus={held['gpu']}",) * uneven + (f"--gres={listed}",) * bool(listed)


class _SlurmJob(Reservation):
    def __init__(self, slurm: Slurm) -> None:
        super().__init__()
        self._slurm, self._id = slurm, slurm.job
        self._nodes: list[str] = []
        #: By node, the options that ask for what the job has there.
        self._gres: dict[str, tuple[str, ...]] = {}
        self.environ = {
            name: value
            for name, value in self.environ.items()
            if name not in _DROPPED
            if name in _KEPT or not name.startswith(("SLURM_", "SQUEUE_", "SCANCEL_", "FERRULE_"))
        }

    def _run(self, *argv: str, script: str = "") -> str:
        try:
            done = subprocess.run(
                argv,
                input=script,
                capture_output=True,
                text=True,
                errors="replace",
                env=self.environ,
                start_new_session=True,
            )
        except OSError as error:
            raise AllocationError(
                f"Cannot run {argv[0]}: {error.strerror}. Slurm's commands must be on PATH."
            ) from None
        if done.returncode:
            output = [printable(line) for line in done.stderr.splitlines()[-20:]]
            raise AllocationError(with_output(f"{argv[0]} failed.", output))
        return done.stdout.strip()

    def _submit(self) -> subprocess.Popen[bytes]:
        defaults = ["--job-name=ferrule", "--output=/dev/null", "--no-requeue", "--no-kill"]
        fixed = ["--parsable", f"--nodes={self._slurm.size}"]
        script = _HOLD.replace('"$1"', str(math.ceil(3 * HOST_TIMEOUT.get())))
        said = self._run("sbatch", *defaults, *self._slurm.sbatch_args, *fixed, script=script)
        found = re.search(r"^(\d+)(?:;(\S+))?$", said, re.MULTILINE)
        if found is None:
            raise AllocationError(f"sbatch gave no job's number, but said {said!r}.")
        self._id = found[1]
        if found[2]:
            self.environ["SLURM_CLUSTERS"] = found[2]
        return subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "ferrule-guard", self._id],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=self.environ,
            start_new_session=True,
        )

    def _cancel(self, guard: subprocess.Popen[bytes]) -> None:
        with suppress(subprocess.TimeoutExpired):
            guard.communicate(b"\n", timeout=30)
        if guard.returncode != 0:
            print(f"ferrule: the job may be left: run scancel {self._id}", file=sys.stderr)

    def _wait_for_nodes(self) -> str:
        pause, silent = 0.05, 0
        query = "squeue", "--noheader", "--states=all", f"--jobs={self._id}", "--format=%T|%N|%r"
        while True:
            try:
                line = self._run(*query).rpartition("\n")[2] or "GONE||None"
                silent = 0
            except AllocationError:
                # A busy controller drops requests, which is no reason to lose a place in its queue.
                silent += 1
                if silent == _MAX_SILENT_POLLS or self._slurm.job:
                    raise
            else:
                state, nodes, reason = line.split("|", 2)
                if state == "RUNNING":
                    return nodes
                why = f"Slurm job {self._id} is {state.lower()}"
                if state not in _WAITING:
                    because = "" if reason == "None" else f" ({reason})"
                    raise AllocationError(f"{why}{because}, so its hosts cannot be used.")
                if reason == "None":
                    self.why = why
                else:
                    self.announce(f"{why}: {reason}")
            self.pause(pause)
            pause = min(pause * 1.3, 5.0)

    def acquire(self) -> Sequence[str]:
        if not self._id:
            self.take(self._submit, self._cancel)
        elif self._slurm.sbatch_args:
            self.announce(
                f"using Slurm job {self._id}, which this process is in, so "
                f"{' '.join(self._slurm.sbatch_args)} has no effect. submit=True makes a new job."
            )
        self._nodes = self._hostnames(self._wait_for_nodes())
        if len(self._nodes) < self._slurm.size:
            raise AllocationError(
                f"Slurm job {self._id} has {len(self._nodes)} nodes, and {self._slurm.size} are "
                "wanted. Ask for fewer, or for a new job with submit=True."
            )
        if not any(map(_CHOOSES_GRES.match, self._slurm.srun_args)):
            self._find_gres()
        return self._nodes[: self._slurm.size]

    def _hostnames(self, nodes: str) -> list[str]:
        return self._run("scontrol", "show", "hostnames", nodes).split()

    def _find_gres(self) -> None:
        """A step that names no GPUs copies the job's request, which was not meant for one task on
        one node: `--gpus-per-task=1` would show it one GPU, and `--gpus=16` could never be met."""
        details = self._run("scontrol", "--details", "show", "job", self._id)
        # A job array's own number stands for all of its jobs.
        records = [f"JobId={record}" for record in f"\n{details}".split("\nJobId=")]
        own = [record for record in records if record.startswith(f"JobId={self._id} ")]
        held = {nodes: _count_gres(gres) for nodes, gres in _NODE_DETAILS.findall("".join(own))}
        uneven = len({counts["gpu"] for counts in held.values()}) > 1
        alike: dict[tuple[str, ...], list[str]] = {}
        for nodes, counts in held.items():
            if counts["gpu"]:
                alike.setdefault(_gres_options(counts, uneven), []).append(nodes)
        for options, lists in alike.items():
            self._gres.update(dict.fromkeys(self._hostnames(",".join(lists)), options))

    def command(self, index: int, python_args: Sequence[str]) -> Sequence[str]:
        # A step for each node, since Slurm ends a whole step when one of its nodes fails. It gets
        # all that the job has there, and shares that with the step that the client may be in.
        argv = ["srun", f"--jobid={self._id}", "--job-name=ferrule", "--overlap", "--whole"]
        argv += self._gres.get(self._nodes[index], ())
        argv += ["--cpu-bind=none", "--mpi=none", *self._slurm.srun_args]
        argv += ["--nodes=1", "--ntasks=1", f"--nodelist={self._nodes[index]}"]
        return [*argv, self._slurm.python, *python_args]
