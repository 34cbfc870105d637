"""The places that a source archive can come from, in the order that they are tried."""

import base64
import http.client
import os
import platform
import shutil
import subprocess
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes, urlsplit

from ferrule_tools.errors import UsageError
from ferrule_tools.pins import Source

_APT_HELPER = Path("/usr/lib/apt/apt-helper")
_TIMEOUT = 60
_MAX_DOWNLOAD = 256 << 20


class UnreachableError(Exception):
    """A route could not give the archive."""


@dataclass(frozen=True)
class Route:
    """One place to get an archive from, and the function that downloads it to a path."""

    location: str
    download: Callable[[str, Path], None]

    def __str__(self) -> str:
        """Without the password that a mirror's address may hold."""
        return _split_credentials(self.location)[0]


def _split_credentials(location: str) -> tuple[str, str]:
    credentials, at, _ = urlsplit(location).netloc.rpartition("@")
    return location.replace(credentials + at, "", 1), credentials


def routes(source: Source, bundled: Path | None) -> list[Route]:
    """A place that the user names, or an sdist's own copy, is the only one tried."""
    if named := _named_route(source.file_name):
        return [named]
    if bundled and (bundled / source.file_name).exists():
        return [Route(str(bundled / source.file_name), _from_file)]
    mirrors = [Route(f"{uri.rstrip('/')}/{source.debian}", _from_apt) for uri in apt_mirrors()]
    return [*mirrors, Route(source.upstream, _from_url)]


def own_route(url: str, project: Path) -> Route:
    """For a source that a project pins. A `url` without a scheme is a path in the project."""
    if "://" not in url:
        return Route(str(project / url), _from_file)
    return _named_route(url.partition("?")[0].rpartition("/")[2]) or Route(url, _from_url)


def _named_route(file_name: str) -> Route | None:
    if not (named := os.environ.get("FERRULE_SOURCES")):
        return None
    if "://" not in named:
        return Route(str(Path(named).expanduser().absolute() / file_name), _from_file)
    try:
        urlsplit(named)
    except ValueError:
        raise UsageError(
            "FERRULE_SOURCES is not a valid URL.", "Name a folder, or a mirror's address."
        ) from None
    return Route(f"{named.rstrip('/')}/{quote(file_name)}", _from_url)


def apt_mirrors() -> list[str]:
    """The mirrors of this machine's own distribution; other people's repositories are not asked."""
    apt = shutil.which("apt-get")
    if not apt or not _APT_HELPER.exists():
        return []
    suites = {"stable", "testing", "unstable", "sid"}
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    listing = subprocess.run(
        [apt, "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"],
        capture_output=True,
        text=True,
    )
    entries = (line.partition(" ") for line in listing.stdout.splitlines())
    found = (
        uri
        for suite, _, uri in entries
        if suite == codename or (suite in suites and "debian" in uri)
    )
    return list(dict.fromkeys(found))


def _from_file(location: str, destination: Path) -> None:
    if not os.path.isfile(location):
        raise UnreachableError("there is no such file")
    shutil.copyfile(location, destination)


def _from_apt(location: str, destination: Path) -> None:
    """apt's own downloader knows the machine's proxies, credentials and mirror lists."""
    options = [f"-oAcquire::http::Timeout={_TIMEOUT}", "-oAPT::Sandbox::User="]
    result = subprocess.run(
        [_APT_HELPER, *options, "download-file", location, destination],
        capture_output=True,
        text=True,
    )
    if result.returncode:
        said = result.stderr.strip().splitlines() or ["apt could not fetch it"]
        raise UnreachableError(said[0].rpartition(destination.name)[2].strip())


def _from_url(location: str, destination: Path) -> None:
    address, credentials = _split_credentials(location)
    try:
        request = urllib.request.Request(address)
        if credentials:  # urllib would take them for a port, and print them in its error
            user, _, password = credentials.partition(":")
            token = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
            data = response.read(_MAX_DOWNLOAD + 1)
            promised = response.headers.get("Content-Length", "")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UnreachableError(str(error).removeprefix("<urlopen error ").rstrip(">")) from None
    if len(data) > _MAX_DOWNLOAD:
        raise UnreachableError(f"it is larger than {_MAX_DOWNLOAD >> 20} MiB")
    if promised.isdecimal() and len(data) < int(promised):
        raise UnreachableError(f"the download was cut at {len(data)} of {promised} bytes")
    destination.write_bytes(data)
