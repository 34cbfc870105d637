"""The quick loop of CONTRIBUTING.md, in a copy of the checkout."""

import pytest
from test_docs_commands import clone, shell  # noqa: F401

from ci.manual import block

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def append(path, text):
    path.write_text(path.read_text() + text)


def test_an_edit_is_tested_at_once_and_tests_and_pages_rebuild_nothing(clone):  # noqa: F811
    loop = block("CONTRIBUTING.md", "ci/nox -s dev")
    assert " passed" in shell(loop.text, clone)

    append(clone / "tests/runtime/conftest.py", "# edited\n")
    append(clone / "docs/actors.md", "Edited.\n")
    assert "ferrule: nothing has changed since it was built" in shell("ci/nox -s wheel 2>&1", clone)

    append(clone / "python/ferrule/__init__.py", "EDITED = 7\n")
    (clone / "test_edit.py").write_text("import ferrule\ndef test(): assert ferrule.EDITED == 7\n")
    assert "1 passed" in shell(f"{loop.lines[1]}\npytest test_edit.py", clone)
