"""The commands that mend a package, for the installer that its environment has."""

import shlex
import shutil
from dataclasses import dataclass

from uv import find_uv_bin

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
        uv = "uv" if shutil.which("uv") else find_uv_bin()
        return quoted(uv, "pip", "install", "--python", python, *arguments)

    def install_torch(self, *arguments: str) -> str:
        torch = self.torch
        command = self.install(
            *self._into(self.installation.distributions.get("torch")), *arguments
        )
        if torch and torch.from_conda:
            command += ", which puts PyPI's build, of several GB, in place of conda's"
        return command

    def upgrade(self, *others: str) -> str:
        if self.package.origin or self._is_loose(self.package):
            return self.rebuild()
        options = dict.fromkeys(["--upgrade", *self._into(self.package)])
        return self.install(*options, self.package.name, *others)

    def replace(self, package: Package, requirement: str) -> str:
        return self.install(*self._into(package), requirement)

    def reinstall(self, package: Package, *options: str) -> str:
        """From where it came. On an index, its name may be a stranger's."""
        if self._is_loose(package):
            return f"the command that built or copied {package.name} in {package.root} again"
        words = ["--force-reinstall", "--no-deps", *self._into(package), *options]
        if (origin := package.origin) is None:
            version = package.version if package.admits(self.installation.python) else None
            return self.install(*words, "==".join(filter(None, (package.name, version))))
        words += ["-e"] * origin.editable
        if origin.is_gone:
            command = self.install(*words, "COPY")
            return f"{command}, where COPY is a new copy of {origin.place}, which is gone"
        return self.install(*words, origin.place)

    def rebuild(self) -> str:
        package = self.package
        options = ["--no-cache-dir", f"--no-binary={package.name}"]
        if self.torch and self.fit.use.parts:
            options.append("--no-build-isolation")  # so that it is built against this torch
        if package.origin and package.origin.is_wheel:
            words = ["--force-reinstall", "--no-deps", *self._into(package), *options]
            command = self.install(*words, "SOURCE")
            return f"{command}, where SOURCE is what {package.origin.place} was built from"
        command = self.reinstall(package, *options)
        return command if self._was_built_here else f"{command}, if its source is published"

    def _into(self, package: Package | None) -> list[str]:
        """A copy in the environment would stay hidden behind one on PYTHONPATH."""
        ahead = self.installation.python.ahead
        if package and package.root in ahead and not self._is_loose(package):
            return ["--upgrade", f"--target={package.root}"]
        return []

    def _is_loose(self, package: Package) -> bool:
        """Whether no installer put it there. It may be source, which `--target` would delete."""
        ahead = package.root in self.installation.python.ahead
        return package.info is None or (ahead and package.info.suffix == ".egg-info")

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
        if torch.version in offered:
            change = self.install_torch("--force-reinstall", f"torch=={torch.version}")
        elif offered:  # the last patch of the nearest release
            nearest = min(reversed(offered), key=lambda v: abs(v.minor - torch.version.minor))
            change = self.install_torch(f"torch=={nearest}")
        elif self.excludes_torch:
            change = self.install_torch(f"torch{self.fit.use.requirement}")
        else:
            return f"Run {self.rebuild()}."
        return f"Run {change}. Or, to keep this torch, {self._keep_torch(torch)}."

    @property
    def excludes_torch(self) -> bool:
        """Whether the package's own requirement rules the installed torch out."""
        torch, requirement = self.torch, self.fit.use.requirement
        if torch is None or requirement is None:
            return False
        return not any(version in requirement for version in (torch.version, torch.stated))

    def _keep_torch(self, torch: InstalledTorch) -> str:
        name = self.package.name
        if self._was_built_here:
            return self.rebuild()
        matching = f"the release of {name} that was made for torch {torch.release}"
        if self.fit.use.needs_cuda_torch and not torch.has_cuda:
            if self.excludes_torch or self.fit.built_for(torch):
                return f"install {matching}, in a build without CUDA, from where this torch came"
            return f"install a build of {name} without CUDA, from where this torch came"
        # An installer finds the release of a pinned package that goes with this torch. But uv
        # does not see a torch outside the environment, and would cover it with PyPI's.
        seen = "pip" in self.installation.distributions or torch.folder.parent == self.package.root
        if seen and self.excludes_torch and not self.package.origin:
            return self.upgrade(f"torch=={torch.version}")
        return f"install {matching}"

    @property
    def _was_built_here(self) -> bool:
        """Indexes refuse wheels tagged `linux_*`, so those come from source."""
        origin = self.package.origin
        if self._is_loose(self.package) or (origin and not origin.is_wheel):
            return True
        return any("-linux_" in tag for tag in self.package.tags)
