"""`python -m ci.editable WHEEL`: makes `.nox/dev`, which imports both packages from the checkout.

The wheel supplies the metadata, the `ferrule` command and the extension module. That module is put
beside the Python sources, where git ignores it.
"""

import shutil
import sys
from pathlib import Path

from ci.bootstrap import ROOT
from ci.environments import make_environment
from ferrule_tools.cache import remove_tree
from ferrule_tools.errors import without_traceback

_SOURCES = {"ferrule": ROOT / "python", "ferrule_tools": ROOT / "build/scripts"}


def make_editable(wheel: Path) -> Path:
    """Returns the environment's folder."""
    folder = make_environment("dev", wheel).parents[1]
    (site,) = folder.glob("lib/python*/site-packages")
    (native,) = site.glob("ferrule/_native.*.so")
    # A process that has the old module mapped would crash if its file were overwritten in place.
    (destination := ROOT / "python/ferrule" / native.name).unlink(missing_ok=True)
    shutil.copy(native, destination)
    for package in _SOURCES:
        remove_tree(site / package)
    (site / "checkout.pth").write_text("".join(f"{path}\n" for path in _SOURCES.values()))
    return folder


if __name__ == "__main__":
    with without_traceback():
        print(make_editable(Path(sys.argv[1])))
