"""A report as text for a terminal, or as Markdown. Names from the wheel stay plain in both."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from ferrule_tools.audit.report import Finding, Report, TorchNeeds, alike, counted, some
from ferrule_tools.audit.torch_verdict import spans
from ferrule_tools.text import plain

# How many files of one rule are spelled out before the rest are counted.
_SHOWN = {"error": 3, "warning": 1}
# Punctuation that is markup anywhere; a dot or dash only where it starts a list or a bare link.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$@!:]|^[-+=]|(?<=[wW]{3})\.|(?<=\d)[.)](?=\s|$)")

Line = tuple[int, str, str]  # depth, label, text


def render(report: Report, *, everything: bool = False) -> str:
    """A report as text for a terminal, with control characters made harmless.

    Args:
        report: From `audit_wheel`.
        everything: Lists every file. Otherwise repeats are grouped, so that it fits a screen.

    Returns:
        The lines, with no newline at the end.
    """
    lines = [f"{report.wheel}: {_verdict(report)}"]
    for depth, label, text in _lines(report, everything):
        lines.append("  " * depth + " ".join(filter(None, (label and f"{label}:", text))))
    return "\n".join(plain(line) for line in lines)


def render_markdown(report: Report, *, everything: bool = False) -> str:
    """A report as Markdown, for a pull request or a job's summary.

    Args:
        report: From `audit_wheel`.
        everything: Lists every file. Otherwise repeats are grouped.

    Returns:
        A heading and a list, in which the wheel's own text is escaped.
    """
    lines = [f"### {literal(report.wheel)}: {_verdict(report)}", ""]
    for depth, label, text in _lines(report, everything):
        parts = (label and f"**{label}:**", literal(text))
        lines.append("  " * (depth - 1) + "- " + " ".join(filter(None, parts)))
    return "\n".join(lines)


def literal(text: str) -> str:
    """Markdown that shows exactly this text: no link, tag, emphasis, mention or table cell."""
    return _MARKUP.sub(r"\\\g<0>", plain(text))


def _verdict(report: Report) -> str:
    if not report.covered:
        return "not covered"
    errors = len(report.errors)
    counts = ((errors, "error"), (len(report.findings) - errors, "warning"))
    parts = [counted(count, noun) for count, noun in counts if count]
    parts += [f"{len(report.allowed)} allowed"] if report.allowed else []
    return ("ok" if report.ok else "FAILED") + (f" ({', '.join(parts)})" if parts else "")


def _lines(report: Report, everything: bool) -> Iterator[Line]:
    if report.covered:
        yield from _summary(report)
    for (severity, rule), group in groupby(report.findings, lambda f: (f.severity, f.rule)):
        findings = list(group)
        yield 1, f"{severity} [{rule}]", ""
        yield from _group(findings, len(findings) if everything else _SHOWN[severity])
    reasons: dict[tuple[str, str], list[str]] = {}
    for finding, reason in report.allowed:
        reasons.setdefault((finding.rule, reason), []).append(finding.file)
    for (rule, reason), files in reasons.items():
        yield 1, f"allowed [{rule}]", f"{some(files, len(files) if everything else 2)} ({reason})"


def _summary(report: Report) -> Iterator[Line]:
    if not report.binaries:
        yield 1, "needs", "no native library: it holds no Linux binary"
    else:
        floor = f"glibc {report.glibc} or later" if report.glibc else "no version of glibc"
        yield 1, "needs", "; ".join(filter(None, (floor, some(report.libraries, 16))))
    if report.torch:
        yield from _torch(report.torch)
    if report.gpu_architectures:
        yield 1, "GPUs", some(report.gpu_architectures, 16)
    yield 1, "space", f"{_bytes(report.compressed)} packed, {_bytes(report.size)} installed"
    for space in report.largest[:3]:
        if space.size * 20 >= report.size:
            spare = space.unloaded * 10 > space.size
            note = f" ({_bytes(space.unloaded)} of debug information and symbols)" * spare
            yield 2, "", f"{_bytes(space.size)} {space.file}{note}"


def _torch(needs: TorchNeeds) -> Iterator[Line]:
    facts = ["the stable ABI" if needs.abi == "stable" else "the C++ ABI"]
    facts += [f"the {needs.string_abi} string ABI"] if needs.string_abi else []
    facts += [f"CUDA {needs.cuda}"] if needs.cuda else []
    facts += ["has files that need a CUDA build of torch"] if needs.cuda_torch else []
    yield 1, "torch", "; ".join(facts)
    if needs.builds:
        yield 2, "has builds for", spans(needs.builds)
    if needs.may_load:
        caveat = " (its symbols resolve, which for the C++ ABI is no proof)" * (needs.abi == "c++")
        yield 2, "may load on", spans(needs.may_load) + caveat
    if needs.cannot_load:
        yield 2, "cannot load on", spans(needs.cannot_load)
    later = f"releases after {needs.newest_known}"
    yield 2, "unknown", ", and ".join(filter(None, (spans(needs.unknown), later)))


def _group(findings: list[Finding], limit: int) -> Iterable[Line]:
    # Files with the same complaint share a line.
    files: dict[str, list[str]] = {}
    for finding in findings:
        files.setdefault(finding.message, []).append(finding.file)
    shown = list(files.items())[:limit]
    for message, names in shown:
        yield 2, "", f"{alike(names, limit)} {message}"
    if rest := len(findings) - sum(len(names) for _, names in shown):
        yield 2, "", f"and {counted(rest, 'more file')} (--all lists them)"
    fixes = dict.fromkeys(fix for finding in findings for fix in finding.fix.split("\n"))
    for fix in list(fixes)[: max(limit, 4)]:
        yield 2, "fix", fix


def _bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
