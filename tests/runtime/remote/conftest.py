import pytest
from remote_kit import LONG, start_worker

import ferrule
from ferrule._keys import new_key


@pytest.fixture(scope="session")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "key"
    path.touch(0o600)
    path.write_text(new_key())
    return path


@pytest.fixture(scope="module")
def worker(key_file):
    process = start_worker(key_file)
    yield process
    process.terminate()
    process.communicate(timeout=LONG)


@pytest.fixture(autouse=True)
def settings(tmp_path_factory, monkeypatch):
    """Changes settings for one test. The hosts' cache is never the user's own."""
    names = {"host_cache"}

    def change(**values):
        names.update(values)
        ferrule.configure(**values)

    monkeypatch.delenv("FERRULE_KEY_FILE", raising=False)
    change(host_cache=tmp_path_factory.getbasetemp() / "hosts")
    yield change
    ferrule.configure(**dict.fromkeys(names))
