"""The commands that mend a package, for the installer that its environment has."""

import shlex
from dataclasses import dataclass

from ferrule_tools.doctor.installed_torch import InstalledTorch
from ferrule_tools.doctor.packages import Installation, Package
from ferrule_tools.doctor.torch_fit import TorchFit


def quoted(*words: str) -> str:
    return f"`{shlex.join(words)}`"


@dataclass(frozen=True)
class Commands:
    package: Package
    installation: Installation
    torch: InstalledTorch | None
    fit: TorchFit

    def install(self, *arguments: str) -> str:
        python = str(self.installation.python.executable)
        if "pip" in self.installation.distributions:
            return quoted(python, "-m", "pip", "install", *arguments)
        return quoted("uv", "pip", "install", "--python", python, *arguments)

    def reinstall(self, package: Package) -> str:
        return self.install("--force-reinstall", "--no-deps", *_origin(package))

    def rebuild(self) -> str:
        name = self.package.name
        options = ["--force-reinstall", "--no-deps", "--no-cache-dir", f"--no-binary={name}"]
        if self.torch and self.fit.use.parts:
            options.append("--no-build-isolation")  # so that it is built against this torch
        command = self.install(*options, *_origin(self.package))
        return command if self._was_built_here else f"{command}, if its source is published"

    def find_library(self, name: str) -> str:
        """A whole sentence."""
        for _, file in self.installation.owners(name):
            return f"Run {quoted('export', f'LD_LIBRARY_PATH={file.place.parent}')}."
        search = f"{quoted('apt-file', 'search', name)} or {quoted('dnf', 'provides', f'*/{name}')}"
        required = self.installation.required_by(self.package)
        if lacking := [
            r for key, r in required.items() if key not in self.installation.distributions
        ]:
            return (
                f"Run {self.install(*lacking)}, which it requires. If that lacks it, try {search}."
            )
        return f"Install the system's package that has it, which {search} names."

    def change_torch(self) -> str:
        """One or two whole sentences."""
        torch, offered = self.torch, self.fit.on_pypi()
        if torch is None:
            return f"Run {self.install(f'torch=={offered[-1]}' if offered else 'torch')}."
        if not offered:
            return f"Run {self.rebuild()}."
        if torch.version in offered:
            change = self.install("--force-reinstall", f"torch=={torch.version}")
        else:  # the last patch of the nearest release
            nearest = min(reversed(offered), key=lambda v: abs(v.minor - torch.version.minor))
            change = self.install(f"torch=={nearest}")
        if torch.from_conda:
            change += ", which puts PyPI's build, of several GB, in place of conda's"
        return f"Run {change}. Or, to keep this torch, {self._keep_torch(torch)}."

    def _keep_torch(self, torch: InstalledTorch) -> str:
        name, requirement = self.package.name, self.fit.use.requirement
        if self._was_built_here:
            return self.rebuild()
        if self.fit.use.needs_cuda_torch and not torch.has_cuda:
            return f"install a build of {name} without CUDA, from where this torch came"
        # An installer finds the release of a pinned package that goes with this torch. But uv
        # does not see a torch outside the environment, and would cover it with PyPI's.
        seen = "pip" in self.installation.distributions or torch.folder.parent == self.package.root
        if seen and requirement is not None and torch.version not in requirement:
            return self.install("--upgrade", name, f"torch=={torch.version}")
        return f"install the release of {name} that was made for torch {torch.release}"

    @property
    def _was_built_here(self) -> bool:
        """Indexes refuse wheels tagged `linux_*`, so those come from source."""
        return bool(self.package.source) or any("-linux_" in tag for tag in self.package.tags)


def _origin(package: Package) -> list[str]:
    return package.source or ["==".join(filter(None, (package.name, package.version)))]
