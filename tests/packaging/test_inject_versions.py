"""The search for versions, beside trying every combination."""

import itertools
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from ferrule_tools.errors import ToolError
from ferrule_tools.inject.package import Wheel
from ferrule_tools.inject.versions import MOST_VERSIONS, choose_versions


@dataclass(eq=False)
class Release(Wheel):
    """Metadata with no file. `wants` holds the requirements of each extra, and of none."""

    name: str
    version: str
    wants: dict


def needs(release, extra):
    return [(r.name, r) for r in map(Requirement, release.wants.get(extra, ()))]


def search(root, index):
    def fetch(name, versions):
        fitting = [each for each in index if each.name == name and each.version in versions]
        if not fitting:
            raise ToolError(f"no {name}{versions}")
        return max(fitting, key=lambda each: int(each.version))

    return choose_versions([root], {}, set(), needs, fetch)


def agrees(root, chosen):
    queue = [(root, "")]
    for release, extra in queue:
        for name, wanted in needs(release, extra):
            if name not in chosen or chosen[name].version not in wanted.specifier:
                return False
            queue += {(chosen[name], more) for more in ("", *wanted.extras)} - set(queue)
    return True


PARTS = ("abc", ("", "[x]"), ("", "==1", "==2", "<3", ">1", "!=2"))
WANTS = st.lists(st.tuples(*map(st.sampled_from, PARTS)).map("".join), max_size=2)
TABLES = st.lists(st.fixed_dictionaries({"": WANTS, "x": WANTS}), min_size=9, max_size=9)


@settings(max_examples=300)
@given(WANTS, TABLES)
def test_versions_are_found_whenever_some_agree(wants, tables):
    root = Release("app", "1", {"": wants})
    keys = itertools.product("abc", "123")
    index = [
        Release(name, version, {k: [w for w in v if w[0] != name] for k, v in table.items()})
        for (name, version), table in zip(keys, tables, strict=True)
    ]
    combinations = itertools.product(index[:3], index[3:6], index[6:])
    if any(agrees(root, dict(zip("abc", each, strict=True))) for each in combinations):
        assert agrees(root, search(root, index))
    else:
        with pytest.raises(ToolError):
            search(root, index)


def test_a_conflict_names_both_sides():
    index = [
        Release("a", "1", {"": ["c<2"]}),
        Release("b", "1", {"": ["c>1"]}),
        *(Release("c", version, {}) for version in "12"),
    ]
    with pytest.raises(ToolError, match=r"a 1 needs c<2 and b 1 needs c>1"):
        search(Release("app", "1", {"": ["a", "b"]}), index)


def test_the_search_stops_at_its_limit():
    index = [Release("a", str(n), {"": ["absent"]}) for n in range(MOST_VERSIONS + 5)]
    with pytest.raises(ToolError, match=f"None of {MOST_VERSIONS} versions of a"):
        search(Release("app", "1", {"": ["a"]}), index)
