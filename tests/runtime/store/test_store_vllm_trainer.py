"""What of the vLLM plug-in needs no vLLM. tests/frameworks has the real servers."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from store_kit import LONG

from ferrule.integrations.vllm import UpdateError, update_servers
from ferrule.store import MissingKeyError


@pytest.fixture
def faulty():
    """A server that answers every request with `.status` and `.body`, and records it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *details):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


WRAPPED = {
    "error": {"message": "Call to collective_rpc method failed: No \x1b[2J 'w'.", "code": 500}
}


@pytest.mark.parametrize(
    ("status", "answer", "reason"),
    [
        (404, "", "VLLM_SERVER_DEV_MODE=1"),
        (500, "out of \x1b[2J memory", "status 500: out of"),
        (500, json.dumps(WRAPPED), r"status 500: No .*'w'\.$"),
        (400, '{"error": "busy"}', 'status 400: {"error": "busy"}'),
    ],
)
def test_a_servers_refusal_is_explained(store, faulty, monkeypatch, status, answer, reason):
    faulty.body = answer.encode()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    store.put("policy", {"w": np.ones(2)})
    faulty.status, url, key = status, f"{faulty.url}/v1/", secrets.token_hex(32)
    address = store.address("127.0.0.1:0", key)
    options = {"address": address, "headers": {"Authorization": "Bearer x"}}
    with pytest.raises(UpdateError, match=reason) as caught:
        update_servers(url, "policy", **options, store_name=store.name).get(LONG)
    assert list(caught.value.failures) == [url] and "\x1b" not in str(caught.value)
    body = {"init_info": {"address": address, "key": "policy"}}
    assert faulty.requests == [("/init_weight_transfer_engine", "Bearer x", body)]


def test_no_server_is_called_for_a_missing_version(store, faulty):
    store.put("policy", {"w": np.ones(2)}, version=5)
    for version in 4, 6:
        with pytest.raises(MissingKeyError):
            update_servers(faulty.url, "policy", version, timeout=0.05, store_name=store.name).get()
    assert faulty.requests == []


@pytest.mark.parametrize(
    ("servers", "error"),
    [("host:8000", ValueError), ("file:///x", ValueError), ([], ValueError), (8000, TypeError)],
)
def test_a_wrong_server_is_refused_at_the_call(servers, error):
    with pytest.raises(error, match="URL"):
        update_servers(servers, "policy")


def test_the_plug_in_imports_no_framework(run_program):
    run_program("""
        import sys
        import ferrule.integrations.vllm
        assert not {"torch", "vllm", "verl", "ray"} & sys.modules.keys()
    """)


def test_an_unknown_vllm_is_refused_only_when_the_backend_is_chosen(run_program, tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = '0.9.2'")
    printed = run_program("""
        import ferrule.integrations.vllm as plug_in
        plug_in.register()
        try:
            plug_in.FerruleWorkerEngine
        except RuntimeError as error:
            print(error)
    """).stdout
    assert "cannot run on vLLM 0.9.2, which lacks vllm.distributed.weight_transfer" in printed
    assert "tested with vLLM 0.32" in printed
