"""Runs a job through the project's backend, once for each set of inputs."""

import re
import shutil
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cached, digest, file_digest
from ferrule_tools.errors import BuildError
from ferrule_tools.progress import StepError, say, step
from ferrule_tools.toolchain.environment import toolchain_digest
from ferrule_tools.wheel import (
    bundle,
    components,
    debug_files,
    exports,
    finish,
    optional_headers,
    provenance,
    variables,
    workspace,
)
from ferrule_tools.wheel.explain import explain_output
from ferrule_tools.wheel.losses import LOG, PROBES
from ferrule_tools.wheel.workspace import Job, open_workspace

# As lld and GNU ld word it.
_UNDEFINED = r"undefined (?:\w+: |reference to [`'])(\w+)"


def compile_wheel(job: Job) -> Path:
    """The finished wheel, in the cache beside its logs. It has not been through the gate."""
    project = job.project
    steps = (bundle, components, debug_files, exports, finish, optional_headers, provenance)
    code = [Path(__file__), *(Path(str(module.__file__)) for module in (*steps, workspace))]
    key = digest(
        [project.snapshot.digest, project.folder.relative_to(project.snapshot.root)],
        [
            variables.passed(job.options),
            project.preparation.cache_key,
            project.config.export,
            [pins.source(name) for name in job.sources],
        ],
        [job.target, job.series, job.static.name, job.settings, job.options.cache_key(), job.setup],
        [
            toolchain_digest(job.setup.compiler),
            [file_digest(file) for file in (*code, finish.PACKER)],
        ],
    )
    reused = True

    def make(out: Path) -> None:
        nonlocal reused
        reused = False
        keep = set(project.config.export)
        while more := _attempt(job, keep, out):
            say(f"  the wheel itself needs {len(more)} hidden symbols, such as {min(more)}")
            keep |= more

    (wheel,) = cached("wheels", f"{project.name}-{key}", make).glob("*.whl")
    if reused:
        say(f"> {project.name}: nothing has changed since it was built")
    return wheel


def _attempt(job: Job, keep: set[str], out: Path) -> set[str]:
    """Writes the wheel to `out`, or returns the further symbols that must stay visible."""
    with open_workspace(job) as space:
        (space.exports / "keep").write_text("\n".join(sorted(keep)))
        (space.exports / "hidden").touch()
        if keep:
            space.forget_compiled_crates()

        def hidden() -> set[str]:
            return set((space.exports / "hidden").read_text().split()) - keep

        with step(f"build {job.project.name}") as build:
            try:
                name = space.hooks(build).build_wheel(str(space.scratch), space.settings)
            except StepError as error:
                if more := hidden() & set(re.findall(_UNDEFINED, error.output)):
                    return more
                probes = space.probes.read_text("utf-8", "replace")
                # A project that asks pkg-config quietly may not say which package it lacks.
                packages = "\n".join(re.findall(r"(?m)^Package .*", probes))
                fix = error.fix or explain_output(error.output) or explain_output(packages)
                raise BuildError(
                    error.message, fix, detail=error.detail, output=error.output, probes=probes
                ) from None
            shutil.copyfile(build.log, out / LOG)
            optional_headers.probe_optional_headers(build, space)
            shutil.copyfile(space.probes, out / PROBES)
        with step(f"strip and pack {job.project.name}") as pack:
            tree = space.scratch / "tree"
            finish.extract(space.scratch / name, tree)
            if more := hidden() & exports.wanted_by(tree):
                return more
            provenance.record(pack, space, tree)
            finish.finish(pack, space.toolchain, job.target, tree, name, out)
    return set()
