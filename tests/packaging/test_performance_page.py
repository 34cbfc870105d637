"""The performance page, its chart and the README's table are made from the kept figures."""

import shutil
import sys
import types
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks import figures, page
from benchmarks.harness import OverStarts, Row


@pytest.fixture
def root(tmp_path):
    shutil.copytree(page.ROOT / page.MEASURED, tmp_path / page.MEASURED)
    shutil.copy(page.ROOT / "README.md", tmp_path)
    (tmp_path / "docs").mkdir()
    return tmp_path


def keep(root, subject, *rows, **changes):
    section = figures.load(root / page.MEASURED)[subject]
    figures.save(replace(section, rows=list(rows), **changes), root / page.MEASURED)


def text(root, name="docs/performance.md"):
    return page.render(root)[root / name]


def test_the_checkouts_pages_show_the_kept_figures():
    for path, expected in page.render().items():
        assert path.read_text() == expected, "run `python -m benchmarks.page`"


def test_each_subject_has_a_place_and_each_case_is_there_once():
    subjects = [path.stem.removeprefix("bench_") for path in page.ROOT.glob("benchmarks/bench_*")]
    assert sorted(subjects) == sorted(name for names in page.PARTS.values() for name in names)
    cases = [row.case for s in figures.load(page.ROOT / page.MEASURED).values() for row in s.rows]
    assert sorted(cases) == sorted(set(cases))


def test_only_a_figure_from_several_starts_has_a_range(root):
    others = {"uv": OverStarts([7, 9]), "ldd": OverStarts([1, 2, 3]), "pip": OverStarts([8])}
    keep(root, "doctor", Row("Many", "s", OverStarts([5, 4, 6.5]), others), Row("One", "s", 2.0))
    peers = "uv: 8 s (7 to 9; 2 starts)<br>pip: 8 s"
    assert f"| Many | **5 s** (4 to 6.5) | 3 | {peers} | ldd: 2 s (1 to 3) |" in text(root)
    assert "| One | **2 s** |  |  |  |" in text(root)


@pytest.mark.parametrize(
    ("unit", "ours", "others", "loss"),
    [
        ("ms", 6, {"Ray": 4, "Monarch": 3, "memcpy": 1}, "Monarch: 3 ms | 2 times"),
        ("ms", 6, {"Ray": 7, "memcpy": 1, "pipe": 1}, None),
        ("a second", 6, {"Ray": 9, "Monarch": 3}, "Ray: 9 a second | 1.5 times"),
        ("GB/s", 6, {"NIXL": 3}, None),
        ("µs of CPU a second", 6, {"Ray": 3}, "Ray: 3 µs of CPU a second | 2 times"),
        ("µs", 0, {"Ray": 3}, None),
        ("µs", 0, {"Ray": 0}, None),
        ("µs", 3, {"Ray": 0}, "Ray: 0 µs | "),
    ],
)
def test_a_peer_that_wins_is_listed_and_drawn(root, unit, ours, others, loss):
    keep(root, "doctor", Row("A <case>", unit, ours, others))
    listed = [line for line in text(root).splitlines() if line.startswith("| [A <case>]")]
    assert listed == ([f"| [A <case>](#the-doctor) | {ours} {unit} | {loss} |"] if loss else [])
    shapes = list(ElementTree.fromstring(text(root, "docs/performance.svg")))
    bar = shapes[[shape.text for shape in shapes].index("A <case>") + 1]
    assert bar.get("fill") == ("#c05621" if loss else "#2b6cb0")


def test_a_section_from_another_machine_says_so(root):
    keep(root, "doctor", Row("One", "s", 2.0), hardware="96 cores of Graviton")
    assert "doctor` measures this. It ran on 96 cores of Graviton." in text(root)


def test_writing_one_subject_changes_it_alone_and_prints_the_goals(root, monkeypatch, capsys):
    before = figures.load(root / page.MEASURED)
    subject = types.ModuleType("benchmarks.bench_build", "Building.\n\nBy hand.")
    subject.run = lambda: [
        Row("Size of the wheel", "MB", 7.25, goal="a tiny wheel", met=False),
        Row("Only a check", "s", 1.0, on_page=False),
    ]
    monkeypatch.setitem(sys.modules, subject.__name__, subject)
    monkeypatch.setattr(page, "ROOT", root)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "build", "--write"])
    command.main()

    printed, written = capsys.readouterr().out, (root / "docs/performance.md").read_text()
    for words in "a tiny wheel", "missed", "Only a check":
        assert words in printed and words not in written
    assert (
        "By hand.\n\n| Case | Ferrule |\n|---|---|\n| Size of the wheel | **7.25 MB** |" in written
    )
    assert "| The runtime's wheel | 7.25 MB |" in (root / "README.md").read_text()
    after = figures.load(root / page.MEASURED)
    assert [name for name in before if before[name] != after[name]] == ["build"]


def test_a_headline_whose_case_is_gone_is_an_error(root):
    keep(root, "build", Row("Renamed", "MB", 2.0))
    with pytest.raises(page.PageError, match=r"'Size of the wheel'.*Correct HEADLINES"):
        page.write(root)


def test_a_subject_with_no_place_is_an_error(root):
    shutil.copy(root / page.MEASURED / "doctor.jsonl", root / page.MEASURED / "novel.jsonl")
    with pytest.raises(page.PageError, match="no place for novel"):
        page.write(root)
