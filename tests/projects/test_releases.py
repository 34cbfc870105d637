"""Whole releases of other people's projects, with no edit and no script."""

import json
import platform
import re
import shutil
import zipfile

import pytest

from ci.published import published_sdist
from ferrule_tools.sources.archive import unpack

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize(
    ("requirement", "module", "options", "wheels"),
    [
        ("markupsafe==3.0.4", "markupsafe/_speedups", [], 15),
        ("msgpack==1.2.4", "msgpack/_cmsgpack", ["--python=3.10,3.14t"], 4),
    ],
)
def test_a_release_with_no_edit(requirement, module, options, wheels, tools, tmp_path):
    unpack(published_sdist(requirement), tmp_path / "source")
    result = json.loads(tools("release", "--json", *options, cwd=tmp_path / "source").stdout)
    assert len(list(tmp_path.glob("source/dist/*"))) == wheels + 1
    for cell in result["cells"]:
        assert int(cell["tests"].split()[0]) > 50 and cell["losses"] == []
        tag = f"{cell['python'].replace('.', '')}-{cell['arch']}"
        with zipfile.ZipFile(cell["wheel"]) as wheel:
            assert f"{module}.cpython-{tag}-linux-gnu.so" in wheel.namelist()


def test_a_torch_extension_is_tested_beside_its_torch(tools, checkout, tmp_path):
    folder = shutil.copytree(checkout / "examples/torch-extension", tmp_path / "source")
    (folder / "tests/test_torch.py").write_text(
        "import softclip, torch\ndef test_release(): assert torch.__version__.startswith('2.10')"
    )
    options = ["release", "--torch=2.10", f"--arch={platform.machine()}", "--json"]
    plan = json.loads(tools(*options, "--dry-run", cwd=folder).stdout)
    assert "3.15" not in [cell["python"] for cell in plan["cells"]]
    assert "has no wheel for Python 3.15" in str(plan["notes"])
    (cell,) = json.loads(tools(*options, "--python=3.12", cwd=folder).stdout)["cells"]
    assert re.match(r"torch 2.10: \d+ passed", cell["tests"])
