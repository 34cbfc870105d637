"""`python -m ci.workflows`: runs actionlint and zizmor on the workflows and the Action."""

import sys
import tempfile
from pathlib import Path

from ci.bootstrap import ROOT
from ci.manual import block
from ferrule_tools.conda import conda_environment
from ferrule_tools.errors import without_traceback
from ferrule_tools.progress import step

ACTION = ROOT / "action.yml"


def check_workflows() -> None:
    actionlint = conda_environment("actionlint", ["actionlint==1.7.12"]) / "bin/actionlint"
    zizmor = Path(sys.executable).with_name("zizmor")
    files = sorted((ROOT / ".github/workflows").glob("*.yml"))
    with step(f"check {len(files)} workflows") as current:
        current.run([actionlint, *files], cwd=ROOT)
        current.run([zizmor, "--offline", "--no-progress", *files, ACTION], cwd=ROOT)
        # actionlint reads an action only through a workflow that uses it: here, the manual's.
        with tempfile.TemporaryDirectory() as name:
            for folder in (".git", ".github/workflows"):
                Path(name, folder).mkdir(parents=True)
            example = block("release.md", "runs-on").text.replace("OWNER/ferrule@TAG", "./")
            Path(name, ".github/workflows/example.yml").write_text(example)
            Path(name, ACTION.name).write_bytes(ACTION.read_bytes())
            current.run([actionlint], cwd=Path(name))


if __name__ == "__main__":
    with without_traceback():
        check_workflows()
