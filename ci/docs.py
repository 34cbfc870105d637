"""`python -m ci.docs`: builds the manual into site/. It is also the build's Sphinx extension.

The pages are plain Markdown that GitHub shows as it is, so what only Sphinx understands is added
here: the menu, which is the README's table of pages, and reStructuredText for the docstrings.
"""

import builtins
import importlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

from ci.bootstrap import ROOT
from ci.surface import GIVEN

_LINK = re.compile(r"\[([^]]+)\]\(([^)]+)\)")


def _toctree(row: str, caption: str = "") -> str:
    """A part of the menu, with the pages that `row` links to."""
    entries = "".join(f"{text.strip('`')} <{page}>\n" for text, page in _LINK.findall(row))
    options = ":hidden:\n" + (f':caption: "{caption}"\n' if caption else "")
    return f"\n```{{toctree}}\n{options}\n{entries}```\n"


def _add_menu(app: Sphinx, page: str, source: list[str]) -> None:
    if page == "README":
        table = source[0].partition("\n## Manual\n")[2]
        for group, links in re.findall(r"^\| (.+?) \| (\[.*) \|$", table, re.MULTILINE):
            source[0] += _toctree(links, group)
    elif page == "docs/api":
        source[0] += _toctree(" ".join(re.findall(r"^\| (\[.*?) \|", source[0], re.MULTILINE)))


def _order_names(app: Sphinx, page: str, source: list[str]) -> None:
    """autodoc follows `__all__`, and misses the names that a package loads on first use."""
    for name in re.findall(r"^\.\. automodule:: (\S+)", source[0], re.MULTILINE):
        package = importlib.import_module(name)
        public = {key: getattr(package, key) for key in package.__all__}
        ordered = sorted(public, key=lambda key: (_kind(public[key]), key))
        vars(package).update(public, __all__=ordered)


def _kind(thing: object) -> int:
    """Functions come first, then classes, and last errors and warnings."""
    return 1 + issubclass(thing, BaseException) if isinstance(thing, type) else 0


def _hide_constructor(app: Sphinx, kind: str, name: str, *_: object) -> tuple[str, None] | None:
    return ("", None) if kind == "class" and name.rpartition(".")[2] in GIVEN else None


def _from_markdown(
    app: Sphinx, kind: str, name: str, thing: object, options: object, lines: list[str]
) -> None:
    """Docstrings have Google's sections, with Markdown's code spans and indented code."""
    text = "\n".join(lines) + "\n"
    # A package's map of itself is for those who read its source.
    text = text.partition("\n\n| ")[0]
    text = re.sub(r"^Examples?:\n", ".. rubric:: Example\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^(\S.*\n\n)(?=    )", r"\1::\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"`([^`]+)`(\w)?", lambda m: f"``{m[1]}``" + (rf"\ {m[2]}" if m[2] else ""), text)
    # Here napoleon takes what is before the first colon for a type, so it is given an empty one.
    text = re.sub(r"^((?:Returns|Yields):\n +)", r"\1: ", text, flags=re.MULTILINE)
    if kind in ("property", "attribute", "data") and text.strip():
        text = f": {text}"
    lines[:] = text.split("\n")


def _keep_builtins(app: Sphinx, page: nodes.document) -> None:
    """The type `bytes` would otherwise link to any attribute of that name."""
    for reference in page.findall(pending_xref):
        if hasattr(builtins, reference["reftarget"]):
            reference.attributes.pop("refspecific", None)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", _add_menu)
    app.connect("source-read", _order_names)
    app.connect("autodoc-process-signature", _hide_constructor)
    app.connect("doctree-read", _keep_builtins)
    # Before napoleon, which has the default priority of 500.
    app.connect("autodoc-process-docstring", _from_markdown, priority=400)
    return {"parallel_read_safe": True}


def build(source: Path, out: Path) -> subprocess.CompletedProcess[str]:
    """Builds the manual of the checkout `source`. Any warning, as for a broken link, fails it."""
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--fail-on-warning", "--quiet", f"--conf-dir={ROOT / 'docs'}", "-d", scratch]
        command = [sys.executable, "-m", "sphinx", *options, str(source), str(out)]
        done = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    if done.returncode == 0:
        shutil.copy(out / "README.html", out / "index.html")
    return done


if __name__ == "__main__":
    result = build(ROOT, ROOT / "site")
    if result.returncode:
        sys.exit(result.stderr)
    print(f"Open {ROOT / 'site/index.html'}")
