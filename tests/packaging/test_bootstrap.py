"""`ci/nox` on a Python with no pip, when the index fails it. `minimal-root` has the success."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ci import bootstrap


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "index").mkdir()
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("page", "fault"),
    [(None, "HTTPError"), ("", "not listed"), (f'<a href="../{bootstrap.PIP}#sha256=0">', "hash")],
)
def test_only_the_pinned_pip_is_run(page, fault, tmp_path, monkeypatch, index):
    folder, address = index
    if page is not None:
        (folder / "pip").mkdir()
        (folder / "pip/index.html").write_text(page)
    (folder / bootstrap.PIP).write_text("another file")
    monkeypatch.setenv("PIP_INDEX_URL", address)
    with pytest.raises(SystemExit, match=f"{fault}.*\n.*PIP_INDEX_URL"):
        bootstrap._download_pip(tmp_path)
    assert not (tmp_path / bootstrap.PIP).exists()
