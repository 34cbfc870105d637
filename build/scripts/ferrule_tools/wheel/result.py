"""What a build gives: the wheel, its audit, and an account of all that it lacks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule_tools.audit import Report
from ferrule_tools.cache import file_digest
from ferrule_tools.errors import BuildError, ToolError, UsageError
from ferrule_tools.wheel import variables
from ferrule_tools.wheel.loss import Loss
from ferrule_tools.wheel.losses import LOG, PROBES, find_losses, is_allowed
from ferrule_tools.wheel.project import Project

_REACHES_ABOVE = re.compile(
    r"(?im)^(?=.*\.\./).*(no such file|not found|does not exist|not an existing|failed to read)"
    r"|failed to find a workspace root"
)


@dataclass(frozen=True)
class Built:
    """A delivered wheel.

    Attributes:
        wheel: In the output folder.
        report: Its audit.
        losses: Extensions that did not compile and probes that failed, unless `allow` has them.
        withheld: The shell's variables and the project's files that the build was not given.
        log: The output of the build, which stays in the cache as long as the wheel does.
        compiler: The one that built it: `gcc` or `clang`.
    """

    wheel: Path
    report: Report
    losses: tuple[Loss, ...]
    withheld: tuple[Loss, ...]
    log: Path
    compiler: str = ""

    def to_json(self) -> dict[str, Any]:
        """What `ferrule-tools wheel --json` prints."""
        return {
            "ok": True,
            "wheel": str(self.wheel),
            "size": self.wheel.stat().st_size,
            "sha256": file_digest(self.wheel),
            "audit": self.report.to_json(),
            "losses": [loss.to_json() for loss in self.losses],
            "withheld": [loss.to_json() for loss in self.withheld],
            "compiler": self.compiler,
            "log": str(self.log),
        }

    def summary(self) -> str:
        """For the end of a build's output, where it is seen."""
        return f"{_account(self.losses, self.withheld)}The build's log is {self.log}"


def check_whole(wheel: Path, project: Project) -> tuple[Loss, ...]:
    """Refuses a wheel that lacks too much.

    Args:
        wheel: In the cache, beside the logs of its build.
        project: What it was built from.

    Returns:
        The losses that the wheel is delivered with.

    Raises:
        ToolError: A platform wheel has no native code, or the project is `strict` and has a loss.
    """
    losses = tuple(loss for loss in find_losses(wheel, project) if not is_allowed(loss, project))
    if losses and (losses[0].rule == "binary" or project.config.strict):
        first = losses[0]
        why = "holds no native code" if first.rule == "binary" else f"lacks {first.name}"
        name = "" if first.rule == "binary" else f'file = "{first.name}", '
        # Where an extension failed, its cause is the one thing to mend.
        failed = first.rule == "binary" and any(loss.rule == "extension" for loss in losses)
        waiver = (
            " If the wheel is meant to be so, add to `allow` in [tool.ferrule]: "
            f'{{ rule = "{first.rule}", {name}reason = "..." }}.'
        )
        raise BuildError(
            f"{wheel.name} {why}, so it was not delivered.",
            first.fix + ("" if failed else waiver),
            detail=_account(losses, (), known_fix=first.fix).rstrip(),
            output=wheel.with_name(LOG).read_text("utf-8", "replace"),
            probes=wheel.with_name(PROBES).read_text("utf-8", "replace"),
        )
    return losses


def withheld(project: Project, *, native: bool) -> tuple[Loss, ...]:
    """What `pip wheel` would have had and this build had not. `native`: it ran a compiler."""
    return (*variables.withheld(project, native=native), *project.snapshot.left_out)


@contextmanager
def explaining(project: Project) -> Iterator[None]:
    """Adds to a build's error what was withheld from it, which may be the cause."""
    try:
        yield
    except UsageError:
        raise
    except ToolError as error:
        more = _account((), withheld(project, native=True))
        error.detail = f"{error.detail}\n{more}".strip("\n")
        output = error.output if isinstance(error, BuildError) else ""
        if _REACHES_ABOVE.search(output) and not (project.folder / "PKG-INFO").exists():
            hint = "If it needs files above that, name the folder that holds them all with --root."
            error.fix = f"{error.fix} The build saw only {project.snapshot.root}. {hint}".lstrip()
        raise


def _account(losses: Sequence[Loss], kept_out: Sequence[Loss], known_fix: str = "") -> str:
    """Several losses often have one cause, so each fix is given once."""
    text, given = "", {known_fix}
    for title, entries in (
        ("the wheel is not whole", losses),
        ("withheld from the build", kept_out),
    ):
        if entries:
            text += f"warning: {title}:\n"
        for entry in entries:
            text += f"  [{entry.rule}] {entry.message}\n"
            text += "" if entry.fix in given else f"    {entry.fix}\n"
            given.add(entry.fix)
    return text
