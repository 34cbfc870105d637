"""The manual: its programs run, its links lead somewhere, and its table of settings is current."""

import re
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from ci import settings_page
from ci.manual import PAGES, ROOT, block, blocks, unclaimed

UNCLAIMED = unclaimed()


def run(code, folder, *launcher):
    (folder / "train.py").write_text(code)
    command = [sys.executable, *launcher, "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_each_block_is_a_program_or_is_claimed_by_a_test(page):
    tokens = MarkdownIt().parse(PAGES[page].read_text())
    rendered = [token.content for token in tokens if token.type in ("fence", "code_block")]
    assert rendered == [each.text for each in blocks(page)], "fence it, at the margin"
    assert all(each.language for each in blocks(page)), "name its language, or `text` for output"
    untested = [each.text for each in UNCLAIMED if each.page == page and each.language != "python"]
    assert untested == [], "run it in a test, with ci.manual.block"


@pytest.mark.parametrize("program", [b for b in UNCLAIMED if b.language == "python"], ids=str)
def test_each_program_runs_and_prints_what_it_says(program, tmp_path):
    assert program.unprinted(run(program.text, tmp_path)) == []


def test_the_actors_example_runs(tmp_path):
    printed = run((ROOT / "examples/actors.py").read_text(), tmp_path)
    assert "pi is about 3.1" in printed
    assert "rank 2 exited with status 1 after ['about to crash']" in printed


WEIGHT_SYNC = """
import types
import numpy as np
from ferrule import store
from ferrule.actor import Actor, current_rank, endpoint, this_host

start, publish, find, pull = {!r}

def part(data, *offsets):
    weights = dict(w=store.LocalShard(data, store.TensorSlice(offsets, data.shape, (2, 2))))
    return types.SimpleNamespace(state_dict=lambda: weights)

class Rank(Actor):
    @endpoint
    def train(self, step):
        row = current_rank().rank
        exec(publish, dict(store=store, step=step, model=part(np.full((1, 2), step + row), row, 0)))

    @endpoint
    def read(self, version):
        column = np.zeros((2, 1), int)
        exec(pull, dict(store=store, version=version, model=part(column, 0, current_rank().rank)))
        return column.ravel().tolist()

trainer_procs, version = this_host().spawn_procs(dict(gpus=2)), 0
exec(start)
trainer_procs.spawn("trainers", Rank).train.call(7).get()
exec(find)
readers = this_host().spawn_procs(dict(gpus=2)).spawn("readers", Rank)
print(readers.read.call(version).get().values())
"""


def test_each_step_of_the_weight_sync_runs_where_it_says(tmp_path):
    steps = re.split(r"\n+# .*\n", block("weight-sync.md", "On every trainer rank").text)
    assert run(WEIGHT_SYNC.format(steps), tmp_path) == "[[7, 8], [7, 8]]\n"


TWO_JOBS = """
import subprocess, sys, numpy as np
from ferrule import store

store.initialize().get()
store.put_state_dict({{"w": np.arange(3)}}, "policy").get()
{trainer}
start = f"import numpy as np; from ferrule import store; address = {{address!r}}\\n"
model = 'model = dict(w=np.zeros(3, int))\\n'
end = 'weights.pull().get(); print(model["w"])'
subprocess.run([sys.executable, "-c", start + model + {other!r} + end], check=True)
"""


def test_another_job_joins_the_store_as_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_KEY_FILE", str(tmp_path / "key"))
    subprocess.run([sys.executable, "-m", "ferrule", "keygen"], check=True)
    trainer, other = block("subscribers.md", "In the other job").text.split("\n\n")
    trainer = trainer.replace(":29700", "127.0.0.1:0")
    assert run(TWO_JOBS.format(trainer=trainer, other=other), tmp_path) == "[0 1 2]\n"


SHARDED_MODEL = """
import os, torch
from torch.distributed.fsdp import fully_shard
from ferrule import store

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo")
model, step = fully_shard(torch.nn.Linear(3, 4)), 5
"""
READ_BACK = """
print(store.get_state_dict("policy", version=5, wait=60).get()["weight"].shape)
torch.distributed.destroy_process_group()
"""


def test_the_store_under_torchrun(tmp_path):
    *steps, end = block("store.md", "initialize_spmd").lines
    code = SHARDED_MODEL + "\n".join(steps) + READ_BACK + end
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    assert run(code, tmp_path, *launcher, "--nproc-per-node=2").count("Size([4, 3])") == 2


TRAINING = """
import os, threading, time
from ferrule.actor import Actor, endpoint, this_host

def all_reduce_grads():
    threading.Event().wait()

class Trainer(Actor):
    @endpoint
    def say(self, line):
        print(line)

    @endpoint
    def step(self):
        all_reduce_grads()

procs = this_host().spawn_procs(dict(gpus=%d), name="trainers")
trainers = procs.spawn("trainers", Trainer)
"""
LOGS = """
procs.logging_option(aggregate_window_sec=60).get()
trainers.slice(gpus=0).say.call("loading shard 0").get()
trainers.say.call("step 100").get()
"""
STATUS = """
trainers.initialized.get()
os.kill(procs.status().get()[1].pid, 9)
trainers.slice(gpus=0).step.call()
while not all(words in repr(procs.status().get()) for words in ("all_reduce_grads", "SIGKILL")):
    time.sleep(0.02)
print(procs.status().get(), flush=True)
os._exit(0)
"""


def test_logs_look_as_shown(tmp_path):
    printed = run(TRAINING % 4 + LOGS, tmp_path)
    assert sorted(printed.splitlines()) == sorted(block("supervision.md", "loading shard").lines)


def test_a_status_looks_as_shown(tmp_path):
    printed = run(TRAINING % 2 + STATUS, tmp_path).replace(str(tmp_path), "/srv")
    printed = re.sub(r" on \S+\)", " on node1)", printed)
    assert block("supervision.md", "busy in step").shows(printed), printed


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_each_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((?:docs/)?([\w-]+\.md)", PAGES["README.md"].read_text()))
    assert listed == PAGES.keys() - {"README.md"}


def test_the_table_of_settings_is_current():
    assert settings_page.PAGE.read_text() == settings_page.settings_page(), "run `ci/nox -s docs`"


def test_the_readmes_examples_are_excerpts_of_tested_ones():
    excerpts = {
        block("README.md", "--cuda 12.9"): block("torch-tutorial.md", "--cuda 12.9"),
        block("README.md", "has kernels"): block("torch-tutorial.md", "the wheel has kernels"),
        block("README.md", "update_servers"): block("vllm.md", "update_servers(URL"),
    }
    for excerpt, whole in excerpts.items():
        assert set(excerpt.lines) <= set(whole.lines), excerpt


def test_each_message_in_troubleshooting_is_in_the_code():
    folders = ("python", "build/scripts", "crates")
    files = [file for name in folders for file in (ROOT / name).rglob("*.[pr][ys]")]
    # A long message is written as several strings, or over several lines.
    code = re.sub(r'"\s*\n\s*f?"|\\\n\s*', "", "".join(file.read_text() for file in files))
    page = (ROOT / "docs/troubleshooting.md").read_text()
    messages = re.findall(r'^\| "(.+?)" \|', page, re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in code] == []
