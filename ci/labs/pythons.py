"""The Pythons of a lab: the client's, which has Ferrule, and the hosts', which must not."""

import site
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: What a host must get from the client.
_SENT = ("ferrule", "cloudpickle")


def client_packages() -> list[Path]:
    """The folders to hide from the hosts."""
    specs = [find_spec(name) for name in _SENT]
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def client_environ(*folders: Path) -> dict[str, str]:
    """Lets `sys.executable` import `folders`, this repository and the Ferrule under test."""
    home = client_packages()[0].parent
    source = [] if str(home) in site.getsitepackages() else [home]
    return {"PYTHONPATH": ":".join(map(str, [*folders, ROOT, *source]))}


def host_python(folder: Path) -> Path:
    """An environment with all of this one's packages, torch and Ray among them, but Ferrule's."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python3*/site-packages")
    for source in map(Path, site.getsitepackages()):
        for entry in source.iterdir() if source.is_dir() else ():
            unwanted = entry.name.lstrip("_").startswith(_SENT) or entry.suffix == ".pth"
            if not unwanted and not (packages / entry.name).is_symlink():
                (packages / entry.name).symlink_to(entry)
    return folder / "bin/python3"


def conda_python(name: str, spec: str) -> str:
    """Another CPython, with no packages."""
    from ferrule_tools.conda import conda_environment

    return str(conda_environment(name, [spec]) / "bin/python")
