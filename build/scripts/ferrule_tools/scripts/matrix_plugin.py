"""A pytest plugin for a cell of the matrix: chooses the tests, and tells what became of them."""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

_ORDERS = json.loads(os.environ["FERRULE_MATRIX_ORDERS"])
_left_out: Counter[str] = Counter()
_outcomes: dict[str, str] = {}
_skips: Counter[str] = Counter()
_strays: list[str] = []
_PREFIX = Path(sys.prefix).resolve()
_PACKAGES = {module.partition(".")[0] for module in _ORDERS["modules"]}


def _put_sources_last() -> None:
    """pytest puts a project's folders first on sys.path, where its sources would hide the wheel.

    `--import-mode=append` would do this too, but fails on a suite with two conftest.py files.
    """
    sys.path.sort(
        key=lambda entry: (
            _PREFIX not in Path(entry).resolve().parents
            and any(Path(entry, name + end).exists() for name in _PACKAGES for end in ("", ".py"))
        )
    )


class _BeforeImport:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name in _PACKAGES:
            _put_sources_last()


sys.meta_path.insert(0, _BeforeImport)


def pytest_collection_finish() -> None:
    _put_sources_last()  # for the processes that tests start


def pytest_configure(config: pytest.Config) -> None:
    for marker in (*_ORDERS["leave_out"], "mixed"):
        config.addinivalue_line("markers", f"{marker}: left out of the matrix's cells")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        if _ORDERS["mixed"]:
            reason = None if item.get_closest_marker("mixed") else ""
        else:
            reason = next(filter(item.get_closest_marker, ("mixed", *_ORDERS["leave_out"])), None)
        (kept if reason is None else dropped).append(item)
        _left_out.update([reason] if reason else [])
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _record(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _record(report)


def _record(report: Any) -> None:
    if _outcomes.get(report.nodeid) != "failed":
        _outcomes[report.nodeid] = report.outcome
    if report.skipped and hasattr(report, "wasxfail"):
        _skips[f"expected to fail: {report.wasxfail}"] += 1
    elif report.skipped:
        reason = report.longrepr[2].removeprefix("Skipped").removeprefix(": ")
        _skips["" if reason == "unconditional skip" else reason] += 1


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under pytest-xdist only the workers collect and import, and each collects the same."""
    if seen := getattr(node, "workeroutput", {}).get(__name__):
        _left_out.clear()
        _left_out.update(seen["left_out"])
        _strays.extend(seen["strays"])


def pytest_sessionfinish(session: pytest.Session) -> None:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _ORDERS["modules"])
    _strays.extend(file for file in files if file and _PREFIX not in Path(file).resolve().parents)
    seen = {"left_out": dict(_left_out), "strays": _strays}
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput[__name__] = seen
    else:
        summary = {"outcomes": _outcomes, "skips": _skips, **seen}
        Path(_ORDERS["summary"]).write_text(json.dumps(summary))
