"""The torch that an environment has, and the process once that is imported."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ferrule_tools.audit import torch_abi
from ferrule_tools.audit.torch_table import release_of
from ferrule_tools.doctor.packages import Installation
from ferrule_tools.doctor.process import Library, Process
from ferrule_tools.elf import ElfError


@dataclass(frozen=True)
class InstalledTorch:
    folder: Path
    stated: str  # its version as it prints it, such as "2.10.0+cpu"
    version: Version  # 2.10.0
    cuda: int | None
    process: Process  # after `import torch`
    loads: bool

    @property
    def release(self) -> str:
        return release_of(self.version)

    @property
    def from_conda(self) -> bool:
        return any(any(prefix.glob("conda-meta/pytorch-2*")) for prefix in self.folder.parents)

    @property
    def has_cuda(self) -> bool:
        return "libtorch_cuda.so" in self.process.by_name

    @property
    def new_strings(self) -> bool:
        c10 = self.process.by_name.get("libc10.so")
        names = filter(torch_abi.is_torch_symbol, c10.symbols.exports if c10 else ())
        return any(map(torch_abi.has_new_strings, names))


def find_torch(
    installation: Installation, process: Process, by_hand: Callable[[str], Library | None]
) -> InstalledTorch | None:
    """Follows `import torch` in a copy of `process`. None if torch is not installed."""
    disk = installation.disk
    folders = (root / "torch" for root in installation.python.search)
    folder = next((f for f in folders if disk.file_of(f / "__init__.py")), None)
    if folder is None:
        return None
    file, listed = disk.file_of(folder / "version.py"), installation.distributions.get("torch")
    text = file.read_text(errors="replace") if file else ""
    printed = re.search(r"^__version__\b.*['\"](.+)['\"]", text, re.MULTILINE)
    stated = printed[1] if printed else (listed and listed.version) or ""
    if not (number := re.match(r"\d+\.\d+(?:\.\d+)?", stated)):
        return None
    cuda = re.search(r"^cuda\b.*= ['\"](\d+)", text, re.MULTILINE)
    process, loads = process.fork(), True
    # torch opens the first with RTLD_GLOBAL, for OpenMP and NVIDIA's libraries. torch._C links the
    # second, and through it the rest.
    for name in ("libtorch_global_deps.so", "libtorch_python.so", *torch_abi.LOADS):
        try:
            if name not in process.by_name and (library := disk.open(folder / "lib" / name)):
                attempt = process.load(library, by_hand)
                loads &= attempt.loads
                if "global" in name:
                    process.everywhere += attempt.scope
        except (ElfError, OSError):  # the examination of torch itself names the file
            loads = False
    return InstalledTorch(
        folder, stated, Version(number[0]), int(cuda[1]) if cuda else None, process, loads
    )
