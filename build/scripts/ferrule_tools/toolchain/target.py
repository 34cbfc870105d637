"""The machines that a wheel is for."""

import platform
import re
import sys
from dataclasses import dataclass

from ferrule_tools.errors import UsageError

ARCHES = ("x86_64", "aarch64")
OLDEST_GLIBC = "2.17"


@dataclass(frozen=True)
class Target:
    """A CPU and the oldest glibc. Raises `UsageError` for one that cannot be built for here."""

    arch: str = platform.machine()
    glibc: str = OLDEST_GLIBC

    def __post_init__(self) -> None:
        if sys.platform != "linux" or not {self.arch, platform.machine()} <= set(ARCHES):
            raise UsageError(
                f"Cannot build for {self.arch} on {sys.platform} {platform.machine()}.",
                f"Build on Linux, on and for {' or '.join(ARCHES)}.",
            )
        if not re.fullmatch(r"2\.[1-9]\d", self.glibc) or self.glibc < OLDEST_GLIBC:
            raise UsageError(
                f"Cannot build for glibc {self.glibc!r}.",
                f"Name a version from {OLDEST_GLIBC} on, such as 2.28.",
            )

    @property
    def triple(self) -> str:
        """Its name for compilers, such as `x86_64-unknown-linux-gnu`."""
        return f"{self.arch}-unknown-linux-gnu"

    @property
    def glibc_release(self) -> tuple[int, int]:
        return (2, int(self.glibc[2:]))

    @property
    def is_cross(self) -> bool:
        """Whether it is another CPU than this machine's."""
        return self.arch != platform.machine()

    @property
    def policy(self) -> str:
        """Its platform tag, such as `manylinux_2_17_x86_64`."""
        return f"manylinux_{self.glibc.replace('.', '_')}_{self.arch}"

    @property
    def platform_tags(self) -> list[str]:
        """Sorted, as PEP 425 asks. pip before 20.3 knows only the older name."""
        older = [f"manylinux2014_{self.arch}"] if self.glibc == OLDEST_GLIBC else []
        return sorted([self.policy, *older])
