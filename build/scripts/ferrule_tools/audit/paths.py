"""Finds the paths of the machine that built a file."""

import re

# Homes, and the folders that containers and CI services build in. /build and /rustc are absent:
# they are what reproducible builds map their paths to.
_BUILD_PATH = re.compile(
    rb"/(?:home|root|Users|tmp|var/tmp|io|project|work|workspace|builds|github|__w|mnt|scratch"
    rb"|opt(?!/rh/)|usr/local/cargo)/[\w.+@/-]{3,300}"
)
_PATH_CHARACTER = re.compile(rb"[\w.+@/}~)-]")
_SOURCE = re.compile(r"\.(?:[ch](?:c|h|pp|xx)?|cuh?|rs|pyx|pxd|[fF](?:90)?|go|zig|[sS]|inc|o|a)$")
_ENOUGH_PATHS = 16


class BuildPaths:
    """The first few in a stream of bytes. With `anywhere`, it is text in which any path counts."""

    def __init__(self, *, anywhere: bool = False) -> None:
        self._anywhere, self._tail = anywhere, b""
        self._found: list[str] = []

    def feed(self, chunk: bytes) -> None:
        """Searches the next part of the file."""
        if len(self._found) < _ENOUGH_PATHS:
            # A path may straddle two chunks, so the last string of one joins the next.
            data = self._tail + chunk
            cut = max(data.rfind(0) + 1, len(data) - 512)
            self._search(data, cut)
            self._tail = data[cut:]

    def finish(self, last: bytes = b"") -> list[str]:
        """Searches `last`, the end of the file, and returns all the paths found."""
        data = self._tail + last
        self._search(data, len(data))
        return self._found

    def _search(self, data: bytes, end: int) -> None:
        for match in _BUILD_PATH.finditer(data, 0, end):
            if len(self._found) >= _ENOUGH_PATHS:
                return
            path, start = match[0].decode(), match.start()
            in_home = path.startswith(("/home/", "/root/", "/Users/")) and path.count("/") > 2
            # Rust packs its strings end to end, so a home counts even right after a letter.
            inner = start and _PATH_CHARACTER.match(data, start - 1)
            if inner and not (self._anywhere or "cargo/" in path):
                continue
            # Programs name /tmp/x and /mnt/x for their own use. A source file is the builder's.
            if (self._anywhere or in_home or _SOURCE.search(path)) and path not in self._found:
                self._found.append(path)
