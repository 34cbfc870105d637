"""Key files, and the commands that make and need them."""

import os
import re

import pytest
from remote_kit import LONG, ferrule_command

from ferrule.__main__ import main
from ferrule._keys import load_key
from ferrule.actor import attach_to_workers
from ferrule.alloc import AllocationError, Static, join_ranks

KEY = "0123456789abcdef" * 4


def test_keygen_makes_a_private_key_and_never_replaces_one(tmp_path, capsys):
    path = tmp_path / "new folder" / "key"
    assert main(["keygen", str(path)]) == 0
    key = path.read_text()
    assert re.fullmatch(r"[0-9a-f]{64}\n", key) and path.stat().st_mode & 0o777 == 0o600
    assert capsys.readouterr().out == f"export FERRULE_KEY_FILE='{path}'\n"
    assert main(["keygen", str(path)]) == 1
    assert "exists" in capsys.readouterr().err and path.read_text() == key


def test_keygen_has_default_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["keygen"]) == 0
    monkeypatch.setenv("FERRULE_KEY_FILE", str(tmp_path / "named"))
    assert main(["keygen"]) == 0
    assert load_key("it") != load_key("it", "~/.config/ferrule/key")


def test_the_worker_refuses_to_start_without_a_key():
    worker = ferrule_command("worker", "--listen", "127.0.0.1:0")
    out, err = worker.communicate(timeout=LONG)
    assert (worker.returncode, out) == (1, "")
    assert "FERRULE_KEY_FILE" in err and "ferrule keygen" in err and "Traceback" not in err


def test_clients_refuse_to_start_without_a_key(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    address = ["127.0.0.1:1"]
    for start in (lambda: Static(address), lambda: attach_to_workers(address), join_ranks):
        with pytest.raises(AllocationError, match="FERRULE_KEY_FILE is not set"):
            start()


@pytest.mark.parametrize(
    ("text", "mode", "reason"),
    [
        (KEY, 0o644, "chmod 600"),
        (KEY, 0o640, "chmod 600"),
        (KEY, 0o602, "chmod 600"),
        (KEY[:-1], 0o600, "64 hex digits"),
        ("", 0o600, "64 hex digits"),
    ],
)
def test_a_bad_key_file_is_refused_and_not_shown(tmp_path, text, mode, reason):
    path = tmp_path / "key"
    path.write_text(text)
    path.chmod(mode)
    with pytest.raises(AllocationError, match=reason) as raised:
        load_key("it", path)
    assert KEY[:32] not in str(raised.value)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent"):
        with pytest.raises(AllocationError, match="ferrule keygen"):
            load_key("it", path)


def test_a_key_in_the_place_of_a_path_is_not_shown(monkeypatch):
    assert load_key("it", KEY) == load_key("it", f"{KEY}\n".encode()) == bytes.fromhex(KEY)
    monkeypatch.setenv("FERRULE_KEY_FILE", KEY)
    for key in (None, KEY[:-1], KEY[:-1].encode()):
        with pytest.raises(AllocationError) as raised:
            load_key("it", key)
        assert KEY[:32] not in str(raised.value)
