"""`python -m ci.workflows`: checks the GitHub workflows with actionlint and zizmor, offline."""

import sys
from pathlib import Path

from ci.bootstrap import ROOT
from ferrule_tools.conda import conda_environment
from ferrule_tools.errors import without_traceback
from ferrule_tools.progress import step


def check_workflows() -> None:
    actionlint = conda_environment("actionlint", ["actionlint==1.7.12"]) / "bin/actionlint"
    zizmor = Path(sys.executable).with_name("zizmor")
    files = sorted((ROOT / ".github/workflows").glob("*.yml"))
    with step(f"check {len(files)} workflows") as current:
        current.run([actionlint, *files], cwd=ROOT)
        current.run([zizmor, "--offline", "--no-progress", *files], cwd=ROOT)


if __name__ == "__main__":
    with without_traceback():
        check_workflows()
