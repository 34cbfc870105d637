"""`ferrule info`: what is linked in, and what this machine offers."""

from __future__ import annotations

import argparse
import importlib.util
import json
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ferrule import FerruleError, __version__, _nvidia
from ferrule._errors import UnavailableError
from ferrule._native import devices
from ferrule.buffer import rdma_overrides

Section = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    report = gather()
    print(json.dumps(report, indent=2) if args.json else "\n".join(lines(report)))
    return 0


def gather() -> Section:
    # torch goes first, so that the NCCL reported is the one that torch brings.
    torch = _section(_torch)
    return {
        "version": __version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        "linked": dict(devices.linked()),
        "rdma": {"providers": sorted(devices.rdma_providers()), "devices": [], **_section(_rdma)},
        "cuda": _section(devices.cuda_report),
        "nccl": _section(_nccl),
        "torch": torch,
    }


def _section(probe: Callable[[], Section]) -> Section:
    try:
        return {"available": True, **probe()}
    except FerruleError as error:
        return {"available": False, "reason": str(error)}


def _rdma() -> Section:
    found, reason = devices.rdma_survey(rdma_overrides())
    return {"devices": found, **({"available": False, "reason": reason} if reason else {})}


def _nccl() -> Section:
    library = _nvidia.nccl()
    return {"version": library.version(), "library": library.path()}


def _torch() -> Section:
    if importlib.util.find_spec("torch") is None:
        raise UnavailableError("It is not installed. Only tensors need it: `pip install torch`.")
    try:
        import torch

        return {
            "version": str(torch.__version__),
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
        }
    except Exception as error:
        raise UnavailableError(
            f"Importing it fails ({type(error).__name__}: {error}). Install it again."
        ) from error


def lines(report: Section) -> Iterator[str]:
    rdma = report["rdma"]
    rows = {
        "ferrule": [f"{report['version']}, Python {report['python']}"],
        "linked": [", ".join(f"{name} {version}" for name, version in report["linked"].items())],
        "providers": [" ".join(rdma["providers"])],
    }
    for name, describe in _DESCRIBERS.items():
        section = report[name]
        rows[name] = [*describe(section)] if section["available"] else [f"no: {section['reason']}"]
    for label, texts in rows.items():
        for index, line in enumerate(texts):
            yield f"{'' if index else label:<10} {printable(line)}"


def printable(text: str) -> str:
    """Device names, paths and other programs' errors must not drive the terminal."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _describe_rdma(section: Section) -> Iterator[str]:
    for device in section["devices"]:
        for port in device["ports"]:
            yield (
                f"{device['name']}:{port['port']} {port['link_layer']}, {port['gigabits']} Gb/s, "
                f"MTU {port['mtu']}, GID {port['gid_index']} ({port['address']})"
            )
        for problem in device["problems"]:
            yield f"{device['name']} is passed over: {problem}"


def _describe_cuda(section: Section) -> Iterator[str]:
    yield f"driver for {section['version']}, {section['library']}"
    for ordinal, gpu in enumerate(section["devices"]):
        direct = "with" if gpu["dmabuf"] or section["peermem"] else "without"
        yield f"{ordinal}: {gpu['name']} at {gpu['pci_address']}, {direct} GPUDirect"


def _describe_nccl(section: Section) -> Iterator[str]:
    yield f"{section['version']}, {section['library']}"


def _describe_torch(section: Section) -> Iterator[str]:
    builds = [
        f"{name} {section[name.lower()]}" for name in ("CUDA", "ROCm") if section[name.lower()]
    ]
    yield f"{section['version']}, built for {' and '.join(builds) or 'the CPU'}"


_DESCRIBERS = {
    "rdma": _describe_rdma,
    "cuda": _describe_cuda,
    "nccl": _describe_nccl,
    "torch": _describe_torch,
}
