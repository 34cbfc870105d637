"""GitHub's workflows run what the checkout says they do. `ci/nox -s lint` checks their syntax."""

import ast
import re

import yaml

from ci.bootstrap import ROOT
from ci.environments import requirements
from ci.frameworks import FRAMEWORKS
from ferrule_tools.matrix import cells

# These make something, measure, or are a part of `release`.
NO_CHECKS = {"bench", "dev", "docs", "native", "pin", "reproduce", "wheel"}


def text(workflow):
    return (ROOT / ".github/workflows" / f"{workflow}.yml").read_text()


def matrix(workflow, job):
    return yaml.safe_load(text(workflow))["jobs"][job].get("strategy", {}).get("matrix", {})


def named_in(script):
    return set(re.findall(r"ci/nox -s ([\w-]+)", script))


def run_by(workflow):
    found = named_in(text(workflow))
    for job in yaml.safe_load(text(workflow))["jobs"]:
        grid = matrix(workflow, job)
        found |= {*grid.get("session", []), *(row["session"] for row in grid.get("include", []))}
    return found


def sessions():
    for node in ast.parse((ROOT / "noxfile.py").read_text()).body:
        for decorator in map(ast.unparse, getattr(node, "decorator_list", [])):
            renamed = re.search(r"name='(.*?)'", decorator)
            yield renamed[1] if renamed else node.name


def test_each_change_gets_all_of_ci_run():
    assert named_in((ROOT / ".ci/run").read_text()) - NO_CHECKS <= run_by("change")


def test_every_other_check_runs_weekly():
    assert set(sessions()) - NO_CHECKS == run_by("change") | run_by("weekly")
    rows = matrix("weekly", "as-root")["include"]
    assert {row["arguments"] for row in rows if row["session"] == "frameworks"} == set(FRAMEWORKS)


def test_each_default_cell_is_in_one_job():
    jobs = [cells.select(choice) for choice in matrix("change", "matrix")["cells"]]
    assert sorted(str(cell) for job in jobs for cell in job) == sorted(map(str, cells.select(None)))
    assert any(len({cell.torch for cell in job}) > 1 for job in jobs), "no job mixes two torches"


def test_the_release_checks_its_metadata_with_the_publish_actions_versions():
    (pins,) = re.findall(r"runtime\.txt has (.*)\n.*gh-action-pypi-publish", text("release"))
    assert set(pins.split()) <= set(requirements("release"))
