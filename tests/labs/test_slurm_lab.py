"""Hosts from a real Slurm of two nodes."""

import json
import os
import signal
import sys

import lab_actors
import lab_client as lab
import pytest
from engine_suite import Engine, EngineSuite
from lab_docs import run_program

from ci.labs.network import wait_until
from ci.labs.pythons import client_environ, host_python
from ci.labs.slurm import start_slurm
from ci.manual import block


@pytest.fixture(scope="module")
def network():
    with lab.bare_network(["a", "b"]) as network:
        network.client.environ.update(start_slurm(network, network.hosts))
        yield network


@pytest.fixture(scope="module")
def python(network):
    return str(host_python(network.folder / "python"))


@pytest.fixture(scope="module")
def engine(python):
    return Engine("Slurm", (2,), {"python": python}, {})


@pytest.fixture
def client(network):
    with lab.client_of(network) as client:
        yield client
    wait_until_empty(network)


def queue(network, columns="%i"):
    return network.client.run("squeue", "--noheader", f"--format={columns}").splitlines()


def wait_until_empty(network):
    wait_until(lambda: not queue(network), "the queue to empty")


class TestSlurm(EngineSuite):
    def check_released(self, network):
        wait_until_empty(network)


def test_options_reach_the_scheduler_as_text(network, client, python):
    name = "$(touch made); a b"
    options = {"job_name": name, "time": "17:00", "exclusive": True, "requeue": False}
    options.update(sbatch_args=["--comment=as is"], srun_args=["--export=ALL,STEP=1"])
    assert client.call(lab.start, "Slurm", 1, python=python, **options) == ["a"]
    assert queue(network, "%j|%l|%C|%k") == [f"{name}|17:00|4|as is"]
    assert client.call(lab.on_all, lab_actors.environment, "STEP") == ["1"]
    assert not list(network.folder.glob("hosts/*/home/made"))


def test_defaults_meant_for_other_jobs_and_steps_are_passed_over(network, python):
    defaults = {"SBATCH_WAIT": "1", "SBATCH_ARRAY_INX": "1-2", "SRUN_CPUS_PER_TASK": "1"}
    with lab.client_of(network, defaults) as client:
        assert client.call(lab.start, "Slurm", 1, python=python, exclusive=True) == ["a"]
        assert queue(network, "%K") == ["N/A"]
        assert client.call(lab.on_all, lab_actors.environment, "SLURM_CPUS_ON_NODE") == ["4"]
    wait_until_empty(network)


def gpus_seen(client):
    named = client.call(lab.on_all, lab_actors.environment, "CUDA_VISIBLE_DEVICES")
    return [len(devices.split(",")) if devices else 0 for devices in named]


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"gpus": 8}, [4, 4]),
        ({"gpus": "made_up:8"}, [4, 4]),
        ({"ntasks_per_node": 3, "gpus_per_task": 1}, [3, 3]),
        ({"gpus_per_node": 2, "srun_args": ["--gres=gpu:1"]}, [1, 1]),
    ],
)
def test_each_host_sees_the_gpus_that_the_job_has_there(client, python, options, seen):
    client.call(lab.start, "Slurm", 2, python=python, **options)
    assert gpus_seen(client) == seen


@pytest.mark.parametrize("options", [["--gpus=7"], ["--ntasks=7", "--gpus-per-task=1"]])
def test_nodes_of_an_allocation_may_have_different_numbers_of_gpus(network, python, options):
    with lab.client_of(network, launcher=["salloc", "--quiet", "--nodes=2", *options]) as client:
        client.call(lab.start, "Slurm", python=python)
        assert sorted(gpus_seen(client)) == [3, 4]
    wait_until_empty(network)


def test_a_refused_option_gives_slurms_reason(client):
    error = client.call(lab.failure_of, "Slurm", 1, partition="absent")
    assert "sbatch failed" in error and "Invalid partition name" in error


def spawn_without_waiting():
    lab.held.procs = lab.held.hosts.spawn_procs()


def test_the_queues_reason_is_shown_until_the_job_runs(network, client, python):
    client.call(lab.allocate, "Slurm", 2, python=python, hold=True)
    client.call(spawn_without_waiting)
    wait_until(lambda: "is pending: JobHeldUser" in client.output(), "the reason")
    assert block("slurm.md", "is pending").shows(
        client.output().replace("JobHeldUser", "Resources")
    )
    assert "pending: Slurm job" in client.call(lab.status)
    assert client.output().count("JobHeldUser") == 1
    network.client.run("scontrol", "release", *queue(network))
    assert client.call(lab.spawn) == ["a", "b"]


@pytest.mark.parametrize("end", ["shutdown", "exit", "kill"])
def test_a_job_that_is_still_queued_is_cancelled(network, client, end):
    client.call(lab.allocate, "Slurm", 2, hold=True)
    wait_until(lambda: "JobHeldUser" in client.output(), "the job")
    {"shutdown": lambda: client.call(lab.shutdown), "exit": client.close, "kill": client.kill}[
        end
    ]()
    wait_until_empty(network)


def error_of_allocation():
    with pytest.raises(lab.AllocationError) as raised:
        lab.held.hosts.initialized.get(60)
    return str(raised.value)


def test_a_job_that_someone_else_cancels_fails_the_allocation(network, client):
    client.call(lab.allocate, "Slurm", 2, hold=True)
    network.client.run("scancel", *wait_until(lambda: queue(network), "the job"))
    assert "is cancelled" in client.call(error_of_allocation)


def test_nodes_that_cannot_run_it_are_named_and_the_job_is_cancelled(client):
    error = client.call(lab.failure_of, "Slurm", 2, python="/absent/python")
    assert ": srun exited" in error and "/absent/python: No such file" in error


def test_it_uses_the_allocation_that_it_is_in_and_leaves_that_running(network, python):
    launcher = ["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=2"]
    with lab.client_of(network, launcher=launcher) as client:
        assert client.call(lab.start, "Slurm", python=python) == ["a", "b"]
        (job,) = queue(network)
        assert client.call(lab.on_all, lab_actors.environment, "SLURM_JOB_ID") == [job] * 2
        client.call(lab.shutdown)
        assert lab.job_processes(network) == []
        assert "has 2 nodes, and 3 are wanted" in client.call(lab.failure_of, "Slurm", 3, time=5)
        assert "--time=5 has no effect" in client.output()
        assert client.call(lab.start, "Slurm", 1, python=python, submit=True) == ["a"]
        assert client.call(lab.on_all, lab_actors.environment, "SLURM_JOB_ID") != [job]
        client.call(lab.shutdown)
        wait_until(lambda: queue(network, "%i %T") == [f"{job} RUNNING"], "only the first job")
    wait_until_empty(network)


def test_the_job_ends_by_itself_if_nothing_is_left_to_cancel_it(network, python):
    with lab.client_of(network, {"FERRULE_HOST_TIMEOUT": "1"}) as client:
        client.call(lab.allocate, "Slurm", 2, python=python)
        processes = lambda: network.client.processes().items()  # noqa: E731
        guards = wait_until(lambda: [p for p, argv in processes() if "ferrule-guard" in argv], "it")
        os.kill(guards[0], signal.SIGKILL)
        client.kill()
    wait_until_empty(network)


def test_check_runs_on_the_nodes_of_the_allocation_that_it_is_in(network, python):
    check = sys.executable, "-m", "ferrule", "check", "--size=1000", "--json", f"--python={python}"
    printed = network.client.run("salloc", "--quiet", "--nodes=2", *check, env=client_environ())
    pairs = json.loads(printed)["pairs"]
    chosen = [(pair["reader"], pair["owner"], pair["chosen"]) for pair in pairs]
    assert chosen[:2] == [("a", "a", "local"), ("b", "b", "local")]
    assert chosen[2:] == [("a", "b", "tcp"), ("b", "a", "tcp")]
    wait_until_empty(network)


def test_the_docs_program_runs(network, python):
    path = f"{os.path.dirname(python)}:{network.client.environ['PATH']}"
    assert run_program(network, block("slurm.md", "Slurm(2"), PATH=path) == ""
    wait_until_empty(network)
