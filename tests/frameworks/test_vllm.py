"""Two FSDP2 trainers on one host, and a real `vllm serve` on another."""

import os
import re
import shlex
import sys
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version as installed
from pathlib import Path

import lab_vllm as lab
import lab_vllm_ranks as ranks
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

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
SHOWN = block("README.md", "both say")
V_PROJ = "model.layers.1.self_attn.v_proj.weight"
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
            "--worker-extension-cls=ci.labs.vllm_cpu.Faults",
            *options,
            env=variables | key_file | env,
        )
        self.url, self.last, self.said = self.server.url, None, []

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
        self.said.append(self.last)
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

    def refuses(self, named, **fault):
        """The next version, altered, is refused, and the server goes on with the last."""
        prompt, tokens = self.call(lab.expected)
        self.call(lab.step, 1e-2)
        self.call(lab.put_altered, "wrong", **fault)
        reason = self.call(lab.failed_update, self.url, "wrong")[self.url]
        assert named in reason and reason.endswith("The weights were not changed.")
        assert not self.is_paused() and self.call(lab.complete, self.url, prompt)[0] == tokens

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


def prove(job, size, learning_rate):
    assert job.size < job.sync_to_other_tokens(learning_rate) < 1.1 * job.size
    job.sync_to_other_tokens(learning_rate)
    assert job.sync(1e-7) < job.size / 10

    assert len(job.loads(3)) == size
    for planned, unplanned in job.loads(3):
        if HAS_PLAN:
            assert planned == pytest.approx(job.size / size, rel=0.01) and unplanned == 0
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
        [
            ({"drop": "model.norm.weight"}, "nothing for model.norm.weight."),
            ({"drop": V_PROJ}, f"nothing for {V_PROJ}."),
            ({"widen": V_PROJ}, f"{V_PROJ} is (128, 64) where the model needs (64, 64)."),
            ({"prefix": "module."}, "has nothing named 'module'"),
        ],
        ids=["missing", "part", "wide", "renamed"],
    )
    def test_wrong_weights_leave_it_serving_the_old_ones(self, job, fault, named):
        job.sync(1e-2)
        job.refuses(named, **fault)

    def test_a_pull_that_fails_pauses_it_until_an_update_succeeds(self, job):
        job.call(lab.step, 1e-2)
        job.call(lab.cut_the_next_pull, job.url)
        reason = job.call(lab.failed_update, job.url)[job.url]
        assert "cut this pull short" in reason and "paused until an update succeeds" in reason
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
        # The README's words are SmolLM2's, whose own test compares them.
        assert replace(SHOWN, text=re.sub("say .*", "say ...", SHOWN.text)).shows(output), output


@newest_only
def test_smollm2_at_size_1(network, key_file, smol):
    with running(network, key_file, smol) as job:
        prove(job, 1, 2e-4)
    # Its first two steps are the example's.
    words = Tokenizer.from_file(f"{smol}/tokenizer.json")
    shown = [line.partition("both say ")[2] for line in SHOWN.lines]
    assert [repr(words.decode(tokens)) for tokens in job.said[:2]] == shown


@newest_only
def test_a_model_with_no_plan_and_no_weights_of_its_own(network, key_file, qwen3):
    layerwise = {"VLLM_RELOAD_MODE": "layerwise"}
    with running(network, key_file, qwen3, "--load-format=dummy", env=layerwise) as job:
        job.sync_to_other_tokens(1e-2)
        assert job.sync(1e-7) < job.size / 10
        assert job.loads(2) == [[0, pytest.approx(job.size, rel=0.01)]]
        assert "passes whole tensors to load_weights" in job.server.output()
        job.refuses(f"nothing for {V_PROJ}.", drop=V_PROJ)


@newest_only
def test_an_llm_in_the_trainers_process_gets_the_bits_that_it_would_from_disk(
    network, key_file, qwen3
):
    env = vllm_environ(network.client, *PATH) | key_file
    env["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # For the test's look at the parameters.
    with Client(network.client, env=env) as client:
        code = block("vllm.md", "update_servers(llm").text
        assert client.call(lab.run_offline, qwen3, code, ON_CPU) == [[], []]


class TestWhatFitsOneRank:
    """vLLM's own models and loaders, built as one rank of a larger server would build them."""

    @pytest.fixture(scope="class")
    @classmethod
    def call(cls, network, tmp_path_factory):
        with Client(network.client, env=vllm_environ(network.client, *PATH)) as client:
            client.call(ranks.start, tmp_path_factory.mktemp("models"))
            yield client.call

    @pytest.mark.parametrize("layout", ranks.LAYOUTS)
    def test_the_checkpoint_fits_and_no_entry_that_it_reads_may_be_missing(self, call, layout):
        assert call(ranks.verdict, layout) is None
        read = call(ranks.entries_read, layout)
        verdicts = call(ranks.without_each, layout)
        # The other stage's layer, or the other rank's two experts. 0.32 has no o_proj.bias.
        unread = [name for name in verdicts.keys() - read if "o_proj.bias" not in name]
        assert len(unread) == {"pipeline": 14, "parallel experts": 6}.get(layout, 0)
        for name, verdict in verdicts.items():
            if name in read:
                assert f"nothing for {name}." in str(verdict)
            else:
                assert verdict is None

    @pytest.mark.parametrize("layout", ranks.LAYOUTS)
    def test_no_entry_that_it_reads_may_have_another_shape(self, call, layout):
        for name, shape, due, verdict in call(ranks.resized_each, layout):
            assert f"{name} is {shape} where the model needs {due}" in str(verdict)

    def test_a_quantised_model(self, call):
        assert call(ranks.verdict, "int8") is None
        for name in V_PROJ, f"{V_PROJ}_scale", "model.layers.1.mlp.down_proj.weight":
            assert f"nothing for {name}" in call(ranks.verdict, "int8", without=name)
        assert f"{V_PROJ} is (128, 64) where" in call(ranks.doubled, "int8", V_PROJ)

    def test_a_state_space_model(self, call):
        assert call(ranks.verdict, "state space") is None
        for leaf in "D", "in_proj.weight":
            name = f"backbone.layers.1.mixer.{leaf}"
            assert f"nothing for {name}." in call(ranks.verdict, "state space", without=name)
            assert f"{name} is (" in call(ranks.doubled, "state space", name)

    def test_all_experts_may_not_be_missing(self, call):
        verdict = call(ranks.verdict, "experts", without=".experts.")
        assert "nothing for model.layers.0.block_sparse_moe.experts.0.w1.weight, " in verdict

    def test_a_tied_head_need_not_be_sent_even_after_a_reload_that_failed(self, call):
        verdict, reason = call(ranks.after_a_failed_load)
        assert "had come to model.norm.weight, of shape (64,): AssertionError()" in reason
        assert verdict is None

    def test_a_loader_that_needs_values_gets_a_warning(self, call):
        assert "cannot check that 'policy' is complete" in call(ranks.with_a_loader_of_values)

    def test_transformers_names_for_experts_are_refused_and_the_manual_mends_them(self, call):
        verdict = call(ranks.as_transformers_has_it, "weights = model.state_dict()")
        assert "has nothing named 'layers.0.mlp'" in verdict
        for way in block("vllm.md", "revert_weight_conversion("), block("vllm.md", "sparse_moe"):
            assert call(ranks.as_transformers_has_it, way.text) is None

    def test_experts_that_the_cpu_backend_packs_are_refused(self, call):
        assert "packs a mixture's experts only when it starts" in call(ranks.found, "experts")
        assert call(ranks.found, "tied") is None


def test_an_untested_release_gets_a_warning(monkeypatch, recwarn):
    check_vllm.__wrapped__()
    assert not [each for each in recwarn if "Ferrule" in str(each.message)]
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    with pytest.warns(RuntimeWarning, match=r"tested with vLLM .*This is 0\.99\.0"):
        check_vllm.__wrapped__()
