"""The manual: its programs run, its links lead somewhere, and its settings table is current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ci import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that cannot run alone follows this comment, and its subject's own tests run it.
BLOCK = re.compile(r"(<!-- fragment -->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (fragment, code) in enumerate(BLOCK.findall(page.read_text()), 1)
    if not fragment
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_each_program_runs(code, tmp_path):
    (tmp_path / "program.py").write_text(code)
    command = [sys.executable, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["actors.py", "buffers.py"])
def test_each_quick_example_runs(name, tmp_path):
    command = [sys.executable, ROOT / "examples" / name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("name", reference.PAGES)
def test_each_generated_page_is_current(name):
    page = (ROOT / "docs" / name).read_text()
    assert page == reference.PAGES[name](), "run `ci/nox -s docs`"


def test_each_message_in_troubleshooting_is_in_the_code():
    folders = ("python", "build/scripts", "crates")
    files = [file for name in folders for file in (ROOT / name).rglob("*.[pr][ys]")]
    # A long message is written as several strings, or over several lines.
    code = re.sub(r'"\s*\n\s*f?"|\\\n\s*', "", "".join(file.read_text() for file in files))
    page = (ROOT / "docs/troubleshooting.md").read_text()
    messages = re.findall(r'^\| "(.+?)" \|', page, re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in code] == []
