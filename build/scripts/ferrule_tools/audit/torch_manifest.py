"""Reads the list of builds in a wheel that `ferrule-tools wheel --torch` made."""

import json
from dataclasses import dataclass

from packaging.version import Version

from ferrule_tools.audit.torch_table import release_of

MANIFEST = "ferrule-torch.json"


@dataclass(frozen=True)
class Choice:
    """A library that a selector may load in its own place."""

    selector: str
    torch: Version  # what it was built against
    stable: bool
    library: str
    without_cuda: str | None  # is loaded instead beside a CPU torch

    @property
    def release(self) -> str:
        return release_of(self.torch)

    def serves(self, version: Version) -> bool:
        """Whether the selector offers it to that version."""
        return version >= self.torch and (self.stable or release_of(version) == self.release)

    @property
    def files(self) -> list[str]:
        return [self.library, *filter(None, [self.without_cuda])]


def read_manifest(text: str) -> list[Choice]:
    """The choices that the manifest lists.

    Raises:
        ValueError: It is malformed, or has a version that this program does not know.
    """
    try:
        manifest = json.loads(text)
        if manifest["version"] != 1:
            raise ValueError("a later ferrule-tools wrote it")
        return [
            Choice(
                str(entry["selector"]),
                Version(Version(build["torch"]).base_version),
                build["abi"] == "stable",
                str(entry["library"]),
                str(entry["without_cuda"]) if entry.get("without_cuda") else None,
            )
            for build in manifest["builds"]
            for entry in build["libraries"]
        ]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"a field is missing or has the wrong type ({error})") from None
