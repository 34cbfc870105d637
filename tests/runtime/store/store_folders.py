"""What the tests of a store's folder share."""

import gc
import json
import zlib
from pathlib import Path

from store_kit import Worker

from ferrule.store._client import client_for
from ferrule.store._saving import Saver

SAMPLE = Path(__file__).parent / "saved" / "format-1"


def saved(path):
    """The manifest's keys, once every file has been checked against it."""
    keys = json.loads((path / "manifest.json").read_text())["keys"]
    for entry in (entry for versions in keys.values() for entry in versions):
        for file in filter(None, (entry["tensors"], entry["structure"])):
            data = (path / file["name"]).read_bytes()
            assert (len(data), f"{zlib.crc32(data):08x}") == (file["bytes"], file["crc32"])
    return keys


def versions_in(path):
    return {key: [entry["version"] for entry in it] for key, it in saved(path).items()}


def in_saver(store):
    store.keys()
    return client_for(store.name).store.saver.spawn("spy", Worker)


def wait_until_tidy():
    [saver] = [found for found in gc.get_objects() if type(found) is Saver]
    saver.__cleanup__(None)


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 0x10
    file.write_bytes(data)
