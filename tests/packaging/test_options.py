"""Each option of `wheel` is a flag and a key of `[tool.ferrule]`, and the flag wins."""

import argparse

import pytest

from ferrule_tools.commands.build_options import add_options, read_options
from ferrule_tools.errors import UsageError
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel.pipeline import with_options
from ferrule_tools.wheel.plan import plan
from ferrule_tools.wheel.project import load_project


def configured(folder, table, *words):
    (folder / "pyproject.toml").write_text(f"[tool.ferrule]\n{table}\n")
    parser = argparse.ArgumentParser()
    add_options(parser)
    return with_options(load_project(folder), read_options(parser.parse_args(words)))


def test_the_table_sets_the_job_and_flags_outrank_it(tmp_path):
    table = "arch = 'aarch64'\nglibc = '2.28'\npython = '3.11'\nconfig-setting = {a = '1', b = '2'}"
    job = plan(configured(tmp_path, table))
    assert (job.target, job.series) == (Target("aarch64", "2.28"), "3.11")
    job = plan(configured(tmp_path, table, "--glibc=2.34", "-Cb=3", "-Cb=4"))
    assert (job.target, job.series) == (Target("aarch64", "2.34"), "3.11")
    assert job.settings == {"a": "1", "b": ["3", "4"]}


def test_a_flag_adds_to_a_list_and_its_paths_start_at_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "here/lib").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    project = configured(tmp_path, "static = ['lib']", "--static=lib", "--static=zlib==1")
    assert project.config.static == ("lib", str(tmp_path / "here/lib"), "zlib==1")


@pytest.mark.parametrize(
    ("table", "words", "said"),
    [
        ("glibc = 2.28", [], "Make it a string"),
        ("arch = 'aarch'", [], "Did you mean 'aarch64'"),
        ("config-setting = { a = 1 }", [], "Make it a string"),
        ("config-setting = ['a=1']", [], "Make it a table"),
        ("", ["--python=3.11", "--python=3.12"], "was given 3.11 and 3.12"),
        ("", ["--arch=x86_64", "--arch=aarch64"], "--arch takes one value"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, table, words, said):
    with pytest.raises(UsageError, match=said):
        configured(tmp_path, table, *words)
