"""Telling vLLM servers to pull a version. Nothing here imports vLLM."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ferrule import store
from ferrule._errors import FerruleError, FerruleTypeError, FerruleValueError
from ferrule._future import Future
from ferrule._text import printable
from ferrule._threads import in_thread


class UpdateError(FerruleError, RuntimeError):
    """Some servers did not load a version. All the others did."""

    #: The reason for each server that failed, by its URL or client.
    failures: dict[Any, Exception]


def _reason(body: bytes) -> str:
    """The message in the body of an error, without vLLM's wrapping."""
    text = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        text = str(json.loads(text)["error"]["message"])
    return printable(text.removeprefix("Call to collective_rpc method failed: ")[:4096])


class _HTTPClient:
    """vLLM's `VLLMWeightSyncClient`. Unlike vLLM's own, it reports why a server refused."""

    def __init__(self, url: str, timeout: float, headers: Mapping[str, str]) -> None:
        if urlsplit(url).scheme not in ("http", "https"):
            raise FerruleValueError(f"A server is a URL such as 'http://host:8000', not {url!r}.")
        self._url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self._headers = {"Content-Type": "application/json", **headers}

    def _post(self, route: str, **body: Any) -> None:
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen  # Slow to import, and workers never need it.

        request = Request(f"{self._url}/{route}", json.dumps(body).encode(), self._headers)
        try:
            with urlopen(request, timeout=self._timeout) as response:
                response.read()
        except HTTPError as error:
            with error:
                reason = _reason(error.read(1 << 20))
            if error.code == 404:
                reason = "vLLM offers it only if it is started with VLLM_SERVER_DEV_MODE=1."
            raise FerruleError(f"/{route} gave status {error.code}: {reason}") from None

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("init_weight_transfer_engine", init_info=init_info)

    def start_weight_update(self) -> None:
        self._post("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("update_weights", update_info=update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("finish_weight_update", weight_version=weight_version)


class _LLMClient:
    """The same for a `vllm.LLM`, whose methods take the bodies of the HTTP requests."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self.start_weight_update = llm.start_weight_update
        self.finish_weight_update = llm.finish_weight_update

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._llm.init_weight_transfer_engine({"init_info": init_info})

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._llm.update_weights({"update_info": update_info})


def _update_one(client: Any, address: str, key: str, version: int) -> None:
    # Every time, since the server may have been restarted.
    client.init_weight_transfer_engine({"address": address, "key": key})
    client.start_weight_update()
    client.update_weights({"version": version})
    client.finish_weight_update(str(version))


def update_servers(
    servers: Any,
    key: str,
    version: int | None = None,
    *,
    address: str | None = None,
    timeout: float = 600.0,
    headers: Mapping[str, str] | None = None,
    store_name: str = "store",
) -> Future[int]:
    """Has vLLM servers load a version of a state dict from the store, all at the same time.

    One process calls it. A server that was restarted, or is new, needs nothing more.

    Args:
        servers: A URL such as `"http://host:8000"`, a `vllm.LLM`, one of vLLM's weight sync
            clients, or a list of those.
        key: The state dict's key. Its entries have the names of the model's checkpoint.
        version: The version to load, which it waits for. By default, the newest.
        address: The store's address for the servers. By default, what `store.address()` gives.
        timeout: Seconds to wait for the version, and for each answer from a URL.
        headers: For each HTTP request, such as `{"Authorization": "Bearer ..."}`.
        store_name: The store, if the job has several.

    Returns:
        A future of the version's number, which is done once every server generates with it.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        UpdateError: Some servers failed, and `.failures` says why. The others are updated.
        MissingKeyError: The version is not in the store, and no server was called.
    """
    several = isinstance(servers, Iterable) and not isinstance(servers, (str, bytes))
    clients = {
        server: _client(server, timeout, headers or {})
        for server in (servers if several else [servers])
    }
    if not clients:
        raise FerruleValueError("servers is empty. Give at least one URL.")
    # Other ranks may still be putting their shards.
    described = store.describe(key, version, timeout, store_name=store_name)

    def update() -> int:
        described.get()
        number = store.latest(key, store_name=store_name).get() if version is None else version
        where = address or store.address(store_name=store_name).get()
        updates = {
            server: in_thread("vllm", partial(_update_one, client, where, key, int(number)))
            for server, client in clients.items()
        }
        failures: dict[Any, Any] = {
            server: error for server, future in updates.items() if (error := future.exception())
        }
        if failures:
            failed = UpdateError(
                f"{len(failures)} of {len(clients)} servers did not load version {number} of "
                f"{key!r}. Mend the cause below, and call update_servers() again."
                + "".join(f"\n  {server}: {error}" for server, error in failures.items())
            )
            failed.failures = failures
            raise failed
        return int(number)

    return in_thread("vllm", update)


def _client(server: Any, timeout: float, headers: Mapping[str, str]) -> Any:
    if isinstance(server, str):
        return _HTTPClient(server, timeout, headers)
    if hasattr(server, "llm_engine"):
        return _LLMClient(server)
    if not hasattr(server, "finish_weight_update"):
        raise FerruleTypeError(
            f"A server is a URL, an LLM or one of vLLM's weight sync clients, not {server!r}."
        )
    return server
