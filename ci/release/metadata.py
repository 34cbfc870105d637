"""Checks what the files say of themselves."""

import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from ferrule_tools.errors import ToolError
from ferrule_tools.progress import step
from ferrule_tools.wheel.statics import SBOM


def check_sbom(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        found = [name for name in archive.namelist() if name.endswith(f".dist-info/{SBOM}")]
        if not found:
            raise ToolError(f"{wheel.name} has no SBOM.", "Set `sbom = true` in [tool.ferrule].")
        fault = JsonStrictValidator(SchemaVersion.V1_6).validate_str(
            archive.read(found[0]).decode()
        )
    if fault:
        raise ToolError(f"The SBOM of {wheel.name} breaks the CycloneDX schema.", detail=str(fault))


def check_metadata(files: Sequence[Path]) -> None:
    with step("check the SBOMs and the metadata") as current:
        for file in files:
            if file.suffix == ".whl":
                check_sbom(file)
        current.run([sys.executable, "-m", "twine", "check", *files])
