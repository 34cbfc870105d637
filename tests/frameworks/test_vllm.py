"""Two FSDP2 trainers on one host, and a real `vllm serve` on another."""

import os
import re
import shlex
import sys
from contextlib import contextmanager
from importlib.metadata import version as installed
from pathlib import Path

import lab_vllm as lab
import pytest
from huggingface_hub import snapshot_download

from ci.bootstrap import ROOT
from ci.labs.client import Client
from ci.labs.vllm_server import BLOCK_SIZE, ON_CPU, VllmServer, vllm_environ
from ci.manual import block
from ferrule.integrations.vllm._versions import TESTED, check_vllm

pytestmark = pytest.mark.timeout(1800)

PATH = Path(__file__).parent, ROOT / "examples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HAS_PLAN = not installed("vllm").startswith("0.32.")
newest_only = pytest.mark.skipif(
    not installed("vllm").startswith(TESTED[-1]), reason="each start of vLLM takes a minute"
)
START, PUBLISH, UPDATE = re.split(r"\n+# .*\n", block("vllm.md", "update_servers(URL").text)
LOADED = re.compile(r"version (\d+) of 'policy': (\d+) bytes by the load plan and (\d+) by")


@pytest.fixture(scope="session")
def smol():
    """Downloaded beforehand, since the lab's hosts reach nothing outside."""
    return snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


@pytest.fixture(scope="session")
def qwen3(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    lab.make_tiny_qwen3(folder, smol)
    return str(folder)


class Job:
    def __init__(self, network, key_file, model, options, env):
        self.network, self.key_file, self.model = network, key_file, model
        self.size = os.path.getsize(f"{model}/model.safetensors")
        words = shlex.split(block("vllm.md", "vllm serve").text.replace("\\\n", " "))
        variables = dict(word.split("=") for word in words[: words.index("vllm")])
        arguments = [model if w == SMOL else w for w in words[words.index("serve") + 1 :]]
        self.server = VllmServer(
            network.hosts[0],
            *arguments,
            "--enable-prompt-tokens-details",
            *options,
            env=variables | key_file | env,
        )
        self.url, self.last = self.server.url, None

    def start_trainers(self):
        env = vllm_environ(self.network.client, *PATH) | self.key_file
        self.client = Client(self.network.client, env=env)
        self.call = self.client.call
        self.call(lab.start, self.model, START)

    def sync(self, learning_rate):
        """One step and one update. Returns the bytes that entered the server's host."""
        version, before = self.call(lab.step, learning_rate), self.server.bytes_received()
        assert self.call(lab.update, self.url) == version
        moved = self.server.bytes_received() - before
        self.check(version)
        return moved

    def check(self, version):
        """The server says what transformers does, at first with nothing from its prefix cache."""
        prompt, self.last = self.call(lab.expected)
        assert self.call(lab.complete, self.url, prompt) == (self.last, 0)
        assert self.call(lab.complete, self.url, prompt) == (self.last, BLOCK_SIZE)
        assert self.call(lab.ask, self.url, "weight_info")[1] == {"weight_version": str(version)}

    def sync_to_other_tokens(self, learning_rate):
        prompt, _ = self.call(lab.expected)
        served, _ = self.call(lab.complete, self.url, prompt)
        moved = self.sync(learning_rate)
        assert self.last != served, "the step must change the tokens, or they prove nothing"
        return moved

    def loads(self, version):
        """For each rank, the bytes that went by the load plan and by load_weights."""
        found = [tuple(map(int, each)) for each in LOADED.findall(self.server.output())]
        return [sizes for number, *sizes in found if number == version]

    def is_paused(self):
        return self.call(lab.ask, self.url, "is_paused")[1]["is_paused"]


@contextmanager
def running(network, key_file, model, *options, env={}):  # noqa: B006
    job = Job(network, key_file, model, options, env)
    try:
        job.start_trainers()
        job.server.wait()
        yield job
    finally:
        print(job.server.output()[-20000:])
        job.server.kill()
        job.client.close()


def prove(job, ranks, learning_rate):
    assert job.size < job.sync_to_other_tokens(learning_rate) < 1.1 * job.size
    job.sync_to_other_tokens(learning_rate)
    assert job.sync(1e-7) < job.size / 10

    assert len(job.loads(3)) == ranks
    for planned, unplanned in job.loads(3):
        if HAS_PLAN:
            assert planned == pytest.approx(job.size / ranks, rel=0.01) and unplanned == 0
        else:
            assert planned == 0 and unplanned >= 0.99 * job.size

    job.server.kill()
    version = job.call(lab.step, learning_rate)
    assert "refused" in job.call(lab.failed_update, job.url)[job.url]
    job.server.start()
    job.server.wait()
    assert job.call(lab.update, job.url) == version
    job.check(version)
    job.sync_to_other_tokens(learning_rate)


class TestQwen3AtSize2:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, network, key_file, qwen3):
        with running(network, key_file, qwen3, "--tensor-parallel-size=2") as job:
            yield job

    def test_it_generates_as_transformers_does_and_again_after_a_kill(self, job):
        prove(job, 2, 1e-2)

    def test_a_request_under_way_goes_on_as_if_it_had_begun_with_the_new_weights(self, job):
        version = job.call(lab.step, 1e-2)
        prompt, new = job.call(lab.expected)
        tokens = job.call(lab.update_during_generation, job.url, prompt, version)
        assert len(tokens) == 300 and tokens[: len(new)] != new
        assert tokens[-50:] == job.call(lab.predicted, prompt + tokens, 50)

    def test_a_request_that_is_refused_leaves_it_serving(self, job):
        job.sync(1e-2)
        prompt, tokens = job.call(lab.expected)
        for info, reason in ({"version": 999}, "999"), ({"step": 1}, "step"), ([{}, {}], "list"):
            assert job.call(lab.ask, job.url, "start_weight_update", any=1)[0] == 200
            status, answer = job.call(lab.ask, job.url, "update_weights", update_info=info)
            assert status >= 400 and reason in answer and "were not changed" in answer
            assert job.call(lab.complete, job.url, prompt)[0] == tokens
        job.sync_to_other_tokens(1e-2)

    @pytest.mark.parametrize(
        ("fault", "named"),
        [({"drop": "model.norm.weight"}, "model.norm.weight"), ({"prefix": "module."}, "module")],
        ids=["missing", "renamed"],
    )
    def test_wrong_weights_pause_it_until_an_update_succeeds(self, job, fault, named):
        job.call(lab.step, 1e-2)
        job.call(lab.put_altered, "wrong", **fault)
        reason = job.call(lab.failed_update, job.url, "wrong")[job.url]
        assert named in reason and "paused until an update succeeds" in reason
        assert "must not generate" in job.call(lab.ask, job.url, "resume", any=1)[1]
        assert job.is_paused()
        job.sync(1e-2)
        assert not job.is_paused()

    def test_the_users_own_pause_outlasts_an_update(self, job):
        job.call(lab.ask, job.url, "pause", any=1)
        version = job.call(lab.step, 1e-2)
        job.call(lab.update, job.url)
        assert job.is_paused()
        job.call(lab.ask, job.url, "resume", any=1)
        job.check(version)

    def test_a_dead_server_does_not_keep_another_from_its_update(self, job):
        dead, version = f"http://{job.server.host.name}:8001", job.call(lab.step, 1e-2)
        assert list(job.call(lab.failed_update, [dead, job.url])) == [dead]
        job.check(version)

    def test_the_manuals_steps(self, job):
        before = job.call(lab.expected)[1]
        job.check(job.call(lab.follow_the_manual, PUBLISH, UPDATE, job.url))
        assert job.last != before

    @pytest.mark.parametrize("own_source", [False, True], ids=["shards", "gathered"])
    def test_vllms_trainer_factory(self, job, own_source):
        before = job.call(lab.expected)[1]
        code = block("vllm.md", "WeightTransferTrainerFactory").text
        job.check(job.call(lab.send_through_factory, code, job.url, own_source))
        assert job.last != before

    def test_the_example_is_a_new_job_that_takes_over_from_a_killed_one(self, job):
        job.client.kill()
        *variables, _, script, _, _ = shlex.split(block("vllm.md", "examples/vllm_sync.py").text)
        assert [variable.split("=")[0] for variable in variables] == list(job.key_file)
        env = vllm_environ(job.network.client) | job.key_file
        command = sys.executable, ROOT / script, job.model, job.url, "2"
        example = job.network.client.start(*command, env=env, stdout=-1, text=True)
        output = example.communicate()[0]
        assert example.returncode == 0 and output.count("vLLM and transformers both say") == 2
        assert block("README.md", "both say").shows(output), output


@newest_only
def test_smollm2_at_size_1(network, key_file, smol):
    with running(network, key_file, smol) as job:
        prove(job, 1, 2e-4)


@newest_only
def test_a_model_with_no_plan_and_no_weights_of_its_own(network, key_file, qwen3):
    layerwise = {"VLLM_RELOAD_MODE": "layerwise"}
    with running(network, key_file, qwen3, "--load-format=dummy", env=layerwise) as job:
        job.sync_to_other_tokens(1e-2)
        assert job.sync(1e-7) < job.size / 10
        assert job.loads(2) == [[0, pytest.approx(job.size, rel=0.01)]]
        assert "passes whole tensors to load_weights" in job.server.output()


@newest_only
def test_an_llm_in_the_trainers_process_gets_the_bits_that_it_would_from_disk(
    network, key_file, qwen3
):
    env = vllm_environ(network.client, *PATH) | key_file
    env["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # For the test's look at the parameters.
    with Client(network.client, env=env) as client:
        code = block("vllm.md", "update_servers(llm").text
        assert client.call(lab.run_offline, qwen3, code, ON_CPU) == [[], []]


def test_an_untested_release_gets_a_warning(monkeypatch, recwarn):
    check_vllm.__wrapped__()
    assert not [each for each in recwarn if "Ferrule" in str(each.message)]
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    with pytest.warns(RuntimeWarning, match=r"tested with vLLM .*This is 0\.99\.0"):
        check_vllm.__wrapped__()
