"""Records in a wheel what it contains: licence texts, a CycloneDX SBOM, `License-Expression`."""

import email.parser
import json
import shutil
from pathlib import Path
from typing import Any

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from ferrule_tools.cache import cache_root
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import Step
from ferrule_tools.wheel import components
from ferrule_tools.wheel.components import Component
from ferrule_tools.wheel.finish import binaries
from ferrule_tools.wheel.statics import SBOM
from ferrule_tools.wheel.workspace import Workspace


def record(current: Step, space: Workspace, tree: Path) -> None:
    """Every wheel gets the licences of what the toolchain linked, and one with a `--library` an
    SBOM. The rest is for `sbom = true`."""
    (info,) = tree.glob("*.dist-info")
    job = space.job
    parts = [components.pinned(name) for name in job.sources]
    libraries = []
    if native := binaries(tree):
        libraries = components.from_libraries(space, native)
        parts += libraries
        shutil.copytree(job.static / "licenses", info / "licenses", dirs_exist_ok=True)
        parts += components.from_static(job.static) + components.from_toolchain(space, native)
        parts += map(components.from_conda, job.linked)
        if job.project.config.sbom and job.project.uses_rust:
            parts += components.from_cargo(current, space)
    for part in parts:
        for text in part.texts:
            folder = info / "licenses" / f"{part.name}-{part.version}"
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(text, folder / text.name)
    for backends in info.glob("sboms/*.json"):
        _steady(backends)
    if job.project.config.sbom or libraries:
        parts.sort(key=lambda part: (part.name, part.version))
        _write_sbom(info, parts)
    if job.project.config.sbom:
        _declare_licences(info, parts)


def _steady(path: Path) -> None:
    """maturin's SBOM holds the build folder, the time and a random serial number."""
    document = json.loads(path.read_text("utf-8").replace(str(cache_root()), "/ferrule"))
    if isinstance(document, dict) and document.get("bomFormat") == "CycloneDX":
        document.pop("serialNumber", None)
        document.get("metadata", {}).pop("timestamp", None)
        path.write_text(json.dumps(document, indent=1))


def _expression(part: Component) -> str:
    try:
        return canonicalize_license_expression(part.license)
    except InvalidLicenseExpression:
        raise ToolError(
            f"{part.name} {part.version} is linked in, but its licence, {part.license!r}, is not "
            "an SPDX expression.",
            "Use a release of it that states one, or turn `sbom` off in [tool.ferrule].",
        ) from None


def _entry(part: Component) -> dict[str, Any]:
    return {
        "type": "library",
        "bom-ref": f"{part.name}@{part.version}",
        "name": part.name,
        "version": part.version,
        **({"purl": part.purl} if part.purl else {}),
        **({"licenses": [{"expression": _expression(part)}]} if part.license else {}),
    }


def _write_sbom(info: Path, parts: list[Component]) -> None:
    fields = email.parser.BytesHeaderParser().parsebytes((info / "METADATA").read_bytes())
    wheel = _entry(Component(fields["Name"], fields["Version"], fields["License-Expression"] or ""))
    entries = [_entry(part) for part in parts]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": wheel},
        "components": entries,
        "dependencies": [{"ref": wheel["bom-ref"], "dependsOn": [e["bom-ref"] for e in entries]}],
    }
    (info / SBOM).parent.mkdir(exist_ok=True)
    (info / SBOM).write_text(json.dumps(document, indent=1) + "\n")


def _terms(expression: str) -> list[str]:
    """The operands of its outermost AND, so that repeats can be dropped."""
    if "(" in expression:
        return [f"({expression})"]
    if " OR " in expression:
        return [f"({' OR '.join(sorted(expression.split(' OR ')))})"]
    return expression.split(" AND ")


def _declare_licences(info: Path, parts: list[Component]) -> None:
    head, _, body = (info / "METADATA").read_text("utf-8").partition("\n\n")
    lines = head.rstrip("\n").split("\n")  # a field may hold a form feed or U+2028
    own = [line.partition(": ")[2] for line in lines if line.startswith("License-Expression:")]
    if any(line.startswith(("License:", "Classifier: License ::")) for line in lines):
        raise ToolError(
            "`sbom` adds to the project's licence, which it states in an older form.",
            'Use an SPDX expression, such as `license = "MIT"`, and no licence classifier.',
        )
    terms = {term for text in (*own, *map(_expression, parts)) for term in _terms(text)}
    licences = info / "licenses"
    texts = sorted(path.relative_to(licences) for path in licences.rglob("*") if path.is_file())
    # These fields arrived in version 2.4 of the format.
    lines = [max(lines[0], "Metadata-Version: 2.4")] + [
        line for line in lines[1:] if not line.startswith(("License-Expression:", "License-File:"))
    ]
    lines += [f"License-Expression: {' AND '.join(sorted(terms))}"] * bool(terms)
    lines += [f"License-File: {text}" for text in texts]
    (info / "METADATA").write_text("\n".join(lines) + "\n\n" + body, "utf-8")
