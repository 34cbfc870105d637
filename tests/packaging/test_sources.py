"""Sources are verified by their contents, whichever route they come by."""

import base64
import http.server
import io
import shutil
import socket
import tarfile
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule_tools import pins
from ferrule_tools.cache import USERS
from ferrule_tools.errors import ToolError
from ferrule_tools.sources import routes
from ferrule_tools.sources.archive import BadArchiveError, contents_hash, unpack
from ferrule_tools.sources.fetch import fetch

FILES = {"src/a.c": b"int a;" * 5000, "README": b"hello"}
NAME = "demo_1.0.orig.tar.gz"


def tarball(files=FILES, top="demo-1.0", mode=0o644, mtime=0, compression="gz"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{top}/{name}")
            member.mode, member.mtime = mode, mtime
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.fixture(scope="module")
def hash_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("hash") / "archive"
    return lambda data: path.write_bytes(data) and contents_hash(path)


@pytest.fixture
def server():
    """Serves `files` on loopback. A path in `cut` is closed halfway."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.asked.append(self.path)
            httpd.authorization = self.headers["Authorization"]
            if self.path not in httpd.files:
                return self.send_error(404)
            data = httpd.files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if self.path in httpd.cut else data)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.files, httpd.cut, httpd.asked = {}, set(), []
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def source(server, hash_of, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FERRULE_SOURCES", raising=False)
    monkeypatch.setattr(routes, "apt_mirrors", list)
    upstream = f"{server.url}/upstream.tar.gz"
    return pins.Source("demo", "1.0", hash_of(tarball()), "MIT", f"pool/{NAME}", upstream)


@pytest.fixture
def apt_mirror(server, source, monkeypatch):
    if not shutil.which("apt-get"):
        pytest.skip("needs apt")
    monkeypatch.setattr(routes, "apt_mirrors", lambda: [f"{server.url}/debian/"])
    return f"/debian/pool/{NAME}"


@given(st.dictionaries(st.text("abc", min_size=1, max_size=4), st.binary(), min_size=1), st.data())
def test_the_hash_ignores_packaging_and_nothing_else(hash_of, files, data):
    expected = hash_of(tarball(files))
    shuffled = dict(data.draw(st.permutations(list(files.items()))))
    assert hash_of(tarball(shuffled, "other", 0o664, 99, "bz2")) == expected
    name = data.draw(st.sampled_from(sorted(files)))
    renamed = {f"{key}d" if key == name else key: value for key, value in files.items()}
    for changed in ({**files, name: files[name] + b"!"}, {**files, "more": b""}, renamed):
        assert hash_of(tarball(changed)) != expected
    assert hash_of(tarball(files, mode=0o755)) != expected


@pytest.mark.parametrize(
    "files", [{"../../out": b"x"}, {"link": "/etc"}, {"link": "../..", "link/out": b"x"}]
)
def test_nothing_is_unpacked_outside_the_destination(files, tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(tarball(files))
    with pytest.raises(BadArchiveError):
        unpack(tmp_path / "a.tar.gz", tmp_path / "one/two")
    assert not (tmp_path / "out").exists()


def test_a_named_folder_is_the_only_place_tried(source, server, tmp_path, monkeypatch):
    server.files["/upstream.tar.gz"] = tarball()
    monkeypatch.setenv("FERRULE_SOURCES", str(tmp_path))
    with pytest.raises(ToolError, match=f"{NAME}: there is no such file"):
        fetch(source)
    (tmp_path / NAME).write_bytes(tarball())
    assert contents_hash(fetch(source)) == source.contents
    assert server.asked == []


def test_a_named_mirror_is_asked_once(source, server, monkeypatch):
    server.files[f"/mirror/{NAME}"] = tarball()
    monkeypatch.setenv("FERRULE_SOURCES", f"{server.url}/mirror/")
    assert fetch(source) == fetch(source)
    assert server.asked == [f"/mirror/{NAME}"]


def test_a_mirrors_password_is_sent_and_never_shown(source, server, monkeypatch, capsys):
    monkeypatch.setenv("FERRULE_SOURCES", server.url.replace("//", "//me:s3cret%40@"))
    with pytest.raises(ToolError, match="404") as caught:
        fetch(source)
    server.files[f"/{NAME}"] = tarball()
    fetch(source)
    assert base64.b64decode(server.authorization.removeprefix("Basic ")) == b"me:s3cret@"
    assert "s3cret" not in str(caught.value) + capsys.readouterr().err


def test_debian_comes_before_upstream(source, server, apt_mirror):
    server.files[apt_mirror] = tarball()
    fetch(source)
    assert server.asked == [apt_mirror]


def test_upstream_serves_when_the_mirror_lacks_it(source, server, apt_mirror, capsys):
    server.files["/upstream.tar.gz"] = tarball(top="demo-0123abc", mtime=5)
    assert contents_hash(fetch(source)) == source.contents
    assert "404" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("wrong", "not the pinned"),
        ("cut", "the download was cut at"),
        ("short", "is cut short or is not a tar archive"),
        ("html", "is cut short or is not a tar archive"),
        ("absent", "404"),
    ],
)
def test_a_bad_download_is_one_error_and_spoils_nothing(source, server, fault, said):
    path = "/upstream.tar.gz"
    served = {
        "wrong": tarball({**FILES, "README": b"evil"}),
        "cut": tarball(),
        "short": tarball()[:100],
        "html": b"<html>sign in</html>",
    }
    server.files = {path: served[fault]} if fault in served else {}
    server.cut = {path} if fault == "cut" else set()
    with pytest.raises(ToolError, match=said) as caught:
        fetch(source)
    assert "FERRULE_SOURCES" in caught.value.fix
    server.files, server.cut = {path: tarball()}, set()
    assert contents_hash(fetch(source)) == source.contents


def test_an_unreachable_source_is_named(source):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a.tar.gz"
        with pytest.raises(ToolError, match=f"{url}: .*refused"):
            fetch(replace(source, upstream=url))


def test_a_cached_archive_that_was_changed_is_fetched_again(source, server):
    server.files["/upstream.tar.gz"] = tarball()
    fetch(source).write_bytes(tarball({"README": b"evil"}))
    assert contents_hash(fetch(source)) == source.contents


def test_nothing_is_installed_or_compiled_before_the_sources_verify(tools, checkout, tmp_path):
    (tmp_path / pins.source("rdma-core").file_name).write_bytes(tarball())
    cache = tmp_path / "cache"
    done = tools(
        "wheel", checkout, "-o", tmp_path, status=1, FERRULE_SOURCES=tmp_path, XDG_CACHE_HOME=cache
    )
    assert done.stderr.count("error:") == 1
    assert pins.source("rdma-core").contents in done.stderr
    kinds = {path.name for path in (cache / "ferrule").iterdir() if path.is_dir()}
    assert kinds - {USERS} == {"sources"}
