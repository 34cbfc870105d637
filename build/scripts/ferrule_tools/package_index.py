"""Lists wheels on the user's package index, and reads them by byte range.

A wheel of torch is up to 900 MB, of which a build or the audit needs a small part.
"""

import io
import os
import re
import ssl
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, cast

import httpx2
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version
from unearth import Link
from unearth.auth import MultiDomainBasicAuth
from unearth.collector import (
    LinkCollectError,
    collect_links_from_location,
    fetch_page,
    parse_html_page,
    parse_json_response,
)
from unearth.fetchers import Fetcher, PyPIClient

from ferrule_tools.errors import ToolError
from ferrule_tools.progress import say
from ferrule_tools.venvs import uv_environment

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FIX = "Check the network and the package index. pip's and uv's settings both apply."
_TIMEOUT = 120
_ATTEMPTS = 3
# Bytes to ask for. Each request that continues the last one asks for four times as many.
_FIRST_REQUEST, _LARGEST_REQUEST = 1 << 18, 1 << 24


@dataclass(frozen=True)
class IndexWheel:
    """One wheel that the index lists."""

    filename: str
    version: Version
    tags: frozenset[Tag]
    link: Link

    @property
    def release(self) -> str:
        """Such as "2.10", for 2.10.1."""
        return f"{self.version.major}.{self.version.minor}"

    @property
    def pythons(self) -> frozenset[str]:
        """The CPythons that its ABI tags name, such as "3.12" and "3.13t"."""
        found = (re.fullmatch(r"cp3(\d+t?)m?", tag.abi) for tag in self.tags)
        return frozenset(f"3.{match[1]}" for match in found if match)

    def runs_on(self, arch: str) -> bool:
        """Whether it is for Linux with glibc on that CPU."""
        return any(re.fullmatch(rf"(many)?linux\w*_{arch}", tag.platform) for tag in self.tags)


def list_wheels(name: str) -> list[IndexWheel]:
    """The wheels of a project, oldest first, without yanked ones and pre-releases.

    Raises:
        ToolError: An index cannot be reached, or none has the project.
    """
    env, project = uv_environment(), canonicalize_name(name)
    links: list[Link] = []
    with _client() as client:
        for index in _indexes(env):
            links += _project_links(client, index, project)
        for place in filter(None, env.get("UV_FIND_LINKS", "").split(",")):
            links += collect_links_from_location(_fetcher(client), _link(place), expand=True)
    wheels = []
    for link in links:
        with suppress(InvalidWheelFilename):
            found, version, _, tags = parse_wheel_filename(link.filename)
            if found == project and not link.is_yanked and not version.is_prerelease:
                wheels.append(IndexWheel(link.filename, version, tags, link))
    if not wheels:
        raise ToolError(f"The package index has no wheel of {name}.", _FIX)
    return sorted(wheels, key=lambda wheel: (wheel.version, wheel.filename))


def torch_wheels(arch: str) -> dict[str, list[IndexWheel]]:
    """Torch's Linux wheels for a CPU, by release from "2.0" on. Both are in order, oldest first.

    Raises:
        ToolError: An index cannot be reached, or none has torch.
    """
    releases: dict[str, list[IndexWheel]] = {}
    for wheel in list_wheels("torch"):
        if wheel.version.major >= 2 and wheel.runs_on(arch):
            releases.setdefault(wheel.release, []).append(wheel)
    return releases


@contextmanager
def open_wheel(wheel: IndexWheel) -> Iterator[zipfile.ZipFile]:
    """Opens a wheel where it lies. Only the members that are read are downloaded.

    Members are fastest read in the order of `infolist()`. Each is checked against its CRC; the
    index's hash covers the whole file, and so is not checked.

    Raises:
        ToolError: The download failed, or the file is damaged.
    """
    try:
        with open_url(wheel.link.url) as stream, zipfile.ZipFile(stream) as archive:
            yield archive
    except zipfile.BadZipFile as error:
        raise ToolError(f"The index's {wheel.filename} is damaged: {error}.", _FIX) from None


@contextmanager
def open_url(url: str) -> Iterator[IO[bytes]]:
    """A seekable stream of the file. From a server without byte ranges, it is downloaded whole.

    Raises:
        ToolError: The download failed.
    """
    link = Link(url)
    with ExitStack() as stack:
        if link.is_file:
            yield stack.enter_context(link.file_path.open("rb"))
            return
        client = stack.enter_context(_client())
        with _fetching(link), _get_range(client, link, 0, 1) as response:
            stream: IO[bytes]
            if response.status_code == httpx2.codes.PARTIAL_CONTENT:
                size = int(response.headers["Content-Range"].rpartition("/")[2])
                stream = io.BufferedReader(_RangeReader(client, link, size))
            else:
                say(f"  the server offers no byte ranges, so all of {link.filename} is downloaded")
                stream = stack.enter_context(tempfile.TemporaryFile())
                stream.writelines(response.iter_bytes())
                stream.seek(0)
        yield stream


class _RangeReader(io.RawIOBase):
    def __init__(self, client: PyPIClient, link: Link, size: int) -> None:
        self._client, self._link, self._size = client, link, size
        self._position = self._block_start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            self._fetch()
        view, start = memoryview(buffer), self._position - self._block_start
        data = memoryview(self._block)[start : start + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self) -> None:
        continues = self._position == self._block_start + len(self._block)
        count = max(_FIRST_REQUEST, min(4 * len(self._block) * continues, _LARGEST_REQUEST))
        count = min(count, self._size - self._position)
        with _fetching(self._link):
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    with _get_range(self._client, self._link, self._position, count) as response:
                        block = response.read()
                    break
                except httpx2.TransportError:
                    if not attempts_left:
                        raise
        if len(block) != count:
            raise ToolError(
                f"The server sent {len(block)} bytes of {self._link.filename} for {count}.", _FIX
            )
        self._block_start, self._block = self._position, block


@contextmanager
def _get_range(client: PyPIClient, link: Link, start: int, count: int) -> Iterator[httpx2.Response]:
    headers = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    with client.get_stream(link.url_without_fragment, headers=headers) as response:
        if not response.is_success:
            raise ToolError(
                f"Could not fetch {link.redacted}: the server answered {response.status_code}.",
                _FIX,
            )
        yield response


@contextmanager
def _fetching(link: Link) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, LinkCollectError) as error:
        raise ToolError(f"Could not fetch {link.redacted}: {error}.", _FIX) from None


def _indexes(env: dict[str, str]) -> list[str]:
    main = env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL") or "https://pypi.org/simple"
    extra = f"{env.get('UV_INDEX', '')} {env.get('UV_EXTRA_INDEX_URL', '')}".split()
    # uv lets an index have a name, as in `pytorch=https://...`.
    return [re.sub(r"^[\w.-]+=", "", index) for index in (main, *extra)]


def _link(place: str) -> Link:
    return Link(place) if "://" in place else Link.from_path(os.path.abspath(place))


def _project_links(client: PyPIClient, index: str, project: str) -> list[Link]:
    link = _link(f"{index.rstrip('/')}/{project}/")
    if link.is_file:
        return list(collect_links_from_location(_fetcher(client), link))
    with _fetching(link):
        try:
            page = fetch_page(_fetcher(client), link)
        except LinkCollectError:
            if client.get(link.url).status_code in (403, 404):  # this index lacks the project
                return []
            raise
    parse = parse_json_response if "json" in page.content_type else parse_html_page
    return list(parse(page))


def _client() -> PyPIClient:
    env = uv_environment()
    certificates = env.get("SSL_CERT_FILE")
    return PyPIClient(
        trusted_hosts=env.get("UV_INSECURE_HOST", "").split(),
        verify=ssl.create_default_context(cafile=certificates) if certificates else True,
        auth=MultiDomainBasicAuth(prompting=False, index_urls=_indexes(env)),
        follow_redirects=True,
        timeout=_TIMEOUT,
    )


def _fetcher(client: PyPIClient) -> Fetcher:
    """unearth's client does not type-check against unearth's own protocol."""
    return cast(Fetcher, client)
