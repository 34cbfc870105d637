"""Listing and reading wheels, on an index that the tests serve on loopback."""

import base64
import os
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fixture_wheels import library, make_wheel

from ferrule_tools.audit.torch_table.survey import index_builds
from ferrule_tools.errors import ToolError
from ferrule_tools.package_index import list_wheels, open_wheel, torch_wheels

LISTED = {
    "torch-2.10.0-cp312-cp312-manylinux_2_28_x86_64.whl": "",
    "torch-2.9.1-cp313-cp313t-manylinux_2_28_x86_64.whl": "",
    "torch-2.9.0-cp312-cp312-manylinux_2_28_x86_64.whl": "data-yanked='broken'",
    "torch-2.11.0rc1-cp312-cp312-manylinux_2_28_x86_64.whl": "",
    "torch-2.8.0-cp312-none-macosx_11_0_x86_64.whl": "",
    "torch-1.13.1-cp310-cp310-manylinux1_x86_64.whl": "",
    "torch-2.8.0.tar.gz": "",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index, status, headers = self.server, 200, {"Content-Type": "text/html"}
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:secret').decode()}":
            status, body = 401, b""
        elif index.fault or not self.path.startswith("/simple/torch/"):
            status, body = index.fault or 404, b""
        elif self.path.endswith("/"):
            body = "".join(f"<a href='{n}' {more}>{n}</a>" for n, more in LISTED.items()).encode()
        else:
            body = index.wheel
            if index.ranges:
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                status, body = 206, body[first : last + 1]
            index.sent += len(body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    files = {
        "torch/lib/libc10.so": library("libc10.so"),
        "torch/large": random.Random(0).randbytes(4 << 20),
        "torch/version.py": "cuda = None",
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.wheel, server.files = make_wheel(tmp_path, files).read_bytes(), files
        server.ranges, server.fault, server.sent = True, None, 0
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv(
            "PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{server.server_port}/simple"
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_releases_are_in_order_without_what_installers_pass_over(index):
    found = {
        release: [w.pythons for w in wheels] for release, wheels in torch_wheels("x86_64").items()
    }
    assert list(found.items()) == [("2.9", [{"3.13t"}]), ("2.10", [{"3.12"}])]
    assert torch_wheels("aarch64") == {}


@pytest.mark.parametrize("ranges", [True, False])
def test_only_the_members_that_are_read_are_downloaded(index, ranges, capsys):
    index.ranges = ranges
    with open_wheel(list_wheels("torch")[-1]) as wheel:
        assert wheel.read("torch/version.py") == b"cuda = None"
        assert (index.sent < 1 << 20) == ranges
        assert wheel.read("torch/large") == index.files["torch/large"]
    assert ("no byte ranges" in capsys.readouterr().err) != ranges


def test_the_tables_survey_reads_a_librarys_exports(index):
    (build,) = index_builds()
    assert [(found.soname, found.exports) for found in build.read()] == [("libc10.so", ["helper"])]


def test_faults_are_named_without_the_password(index):
    wheel = list_wheels("torch")[-1]
    with pytest.raises(ToolError, match="has no wheel of absent"):
        list_wheels("absent")
    index.wheel = index.wheel[:-100]
    with pytest.raises(ToolError, match="is damaged"), open_wheel(wheel):
        pass
    index.fault = 503
    with pytest.raises(ToolError, match="503") as listing:
        list_wheels("torch")
    with pytest.raises(ToolError, match="503") as reading, open_wheel(wheel):
        pass
    assert "secret" not in f"{listing.value}{reading.value}"
