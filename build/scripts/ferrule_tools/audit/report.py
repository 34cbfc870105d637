"""The record that an audit returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """One rule's complaint about one file.

    `message` names the first few symbols or paths, and `names` holds them all.
    """

    rule: str
    severity: Severity
    file: str
    message: str
    fix: str
    names: tuple[str, ...] = ()
    allowable: bool = True  # False where no reason could make the file work

    def to_json(self) -> dict[str, Any]:
        """The finding as `--json` prints it."""
        fields = {key: value for key, value in vars(self).items() if key != "allowable"}
        return {**fields, "names": list(self.names)}


@dataclass(frozen=True)
class TorchNeeds:
    """Which torch a wheel loads on. Releases are written as "2.10"."""

    abi: Literal["stable", "c++"]
    string_abi: Literal["old", "new"] | None  # None if it passes no string to torch, or has both
    cuda: int | None  # the major release of CUDA that its kernels or libraries come from
    cuda_torch: bool  # whether a file needs a CUDA build of torch
    cannot_load: tuple[str, ...]
    may_load: tuple[str, ...]
    unknown: tuple[str, ...]  # as is every release after `newest_known`
    builds: tuple[str, ...]  # the releases that it has a build for, if it has several
    newest_known: str

    def to_json(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}


@dataclass(frozen=True)
class Space:
    """The bytes that one member takes: unpacked, in the zip, and never loaded."""

    file: str
    size: int
    compressed: int
    unloaded: int  # debug information and symbol tables, which `strip` would remove


@dataclass(frozen=True)
class Report:
    """The result of auditing one wheel. `ok` is the verdict, and `findings` the reasons."""

    wheel: str
    strict: bool = False
    covered: bool = True
    findings: tuple[Finding, ...] = ()
    allowed: tuple[tuple[Finding, str], ...] = ()  # each with the project's reason
    libraries: tuple[str, ...] = ()  # those that must come from outside the wheel
    glibc: str | None = None  # the oldest release that has every symbol in use
    binaries: int = 0
    size: int = 0
    compressed: int = 0
    largest: tuple[Space, ...] = ()
    torch: TorchNeeds | None = None  # None if no file links torch
    gpu_architectures: tuple[str, ...] = ()

    @property
    def errors(self) -> tuple[Finding, ...]:
        """The findings that are not mere warnings."""
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def ok(self) -> bool:
        """Whether there is no error, and under `strict` no warning either."""
        return not (self.findings if self.strict else self.errors)

    def to_json(self) -> dict[str, Any]:
        """The report as `--json` prints it."""
        return {
            "wheel": self.wheel,
            "ok": self.ok,
            "covered": self.covered,
            "findings": [finding.to_json() for finding in self.findings],
            "allowed": [{**f.to_json(), "reason": reason} for f, reason in self.allowed],
            "needs": {
                "libraries": list(self.libraries),
                "glibc": self.glibc,
                "torch": self.torch and self.torch.to_json(),
                "gpu_architectures": list(self.gpu_architectures),
            },
            "space": {
                "size": self.size,
                "compressed": self.compressed,
                "largest": [dict(vars(space)) for space in self.largest],
            },
        }


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def alike(names: Sequence[str], limit: int) -> str:
    """`a (like b and 12 more)`: a singular subject, for a message that holds for each."""
    others = f" (like {some(names[1:], max(limit - 1, 1))})" if names[1:] else ""
    return names[0] + others


def some(names: Sequence[str], limit: int = 4) -> str:
    """`a, b, c, d and 12 more`, with no name longer than a line."""
    shown = ", ".join(name if len(name) <= 100 else f"{name[:97]}..." for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
