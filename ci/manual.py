"""The code blocks of the README and the docs, for the tests that run them.

A Python block runs as a program of its own, unless a test claims it by calling `block` with two
string literals. Every other block must be claimed: tests/packaging/test_docs.py checks that.
"""

import ast
import re
from dataclasses import dataclass

from ci.bootstrap import ROOT

PAGES = {page.name: page for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str
    number: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}-{self.number}"

    @property
    def lines(self) -> list[str]:
        return self.text.splitlines()

    def shows(self, output: str) -> bool:
        """Whether `output` has these lines, with any number for a number and any text for `...`."""
        parts = [re.sub(r"\d+", r"\\d+", re.escape(part)) for part in self.text.split("...")]
        return bool(re.search("^" + ".*".join(parts), output + "\n", re.DOTALL | re.MULTILINE))

    def unprinted(self, output: str) -> list[str]:
        """A comment after a `print` is a line of the output. These ones are not."""
        promised = re.findall(r"^ *print\(.*\)  # (.*)", self.text, re.MULTILINE)
        return [line for line in promised if line not in output.splitlines()]


def blocks(page: str) -> list[Block]:
    found = _FENCED.findall(PAGES[page].read_text())
    return [Block(page, number, *parts) for number, parts in enumerate(found, 1)]


def block(page: str, words: str) -> Block:
    """The one block of that page that holds `words`."""
    found = [each for each in blocks(page) if words in each.text]
    if len(found) != 1:
        raise LookupError(f"{len(found)} blocks of {page} hold {words!r}, and one should.")
    return found[0]


def unclaimed() -> list[Block]:
    claimed = set()
    for file in ROOT.glob("tests/**/test_*.py"):
        if "ci.manual" not in (source := file.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Call(
                    ast.Name("block"), [ast.Constant(str(page)), ast.Constant(str(words))]
                ):
                    claimed.add(block(page, words))
    return [each for page in PAGES for each in blocks(page) if each not in claimed]
