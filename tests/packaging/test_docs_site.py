"""The manual builds into a site that is whole, and a broken link stops it."""

import importlib
import re

from ci import docs
from ci.manual import PAGES, ROOT

PACKAGES = ("", ".actor", ".alloc", ".buffer", ".collective", ".store")


def test_the_site_has_every_page_and_public_name_and_needs_no_other_host(tmp_path):
    done = docs.build(ROOT, tmp_path)
    assert done.returncode == 0, done.stderr

    menu = re.findall(r'class="toctree-l1.*?href="(.*?)"', (tmp_path / "index.html").read_text())
    wanted = {str(page.relative_to(ROOT).with_suffix(".html")) for page in PAGES.values()}
    assert set(menu) == wanted - {"README.html"}

    api = "".join(page.read_text() for page in tmp_path.glob("docs/api/*.html"))
    described = set(re.findall(r' id="(ferrule[\w.]+)"', api))
    for package in (importlib.import_module(f"ferrule{suffix}") for suffix in PACKAGES):
        public = {f"{package.__name__}.{name}" for name in package.__all__ if name[0] != "_"}
        assert public - described == set()
    # A static method, a class method, and one that is inherited from a private class.
    methods = {"actor.Channel.open", "collective.Communicator.create", "actor.ProcMesh.slice"}
    assert {f"ferrule.{name}" for name in methods} <= described
    assert "put_state_dict" in (tmp_path / "searchindex.js").read_text()

    loads = re.compile(r"""(?: src=|<link [^>]*href=|url\(|@import )["']?(?:https?:)?//""")
    files = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]
    assert [file.name for file in files if loads.search(file.read_text())] == []


def test_each_kind_of_broken_link_fails_the_build(tmp_path):
    links = "[page](gone.md) [heading](docs/a.md#nowhere) [file](examples/lost.py)"
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(f"# T\n\n{links}\n\n## Manual\n\n| G | [A](docs/a.md) |\n")
    (tmp_path / "docs/a.md").write_text("# A\n")
    (tmp_path / "docs/unlisted.md").write_text("# U\n")
    done = docs.build(tmp_path, tmp_path / "site")
    assert done.returncode == 1
    assert [w for w in ("gone", "nowhere", "lost.py", "unlisted") if w not in done.stderr] == []
