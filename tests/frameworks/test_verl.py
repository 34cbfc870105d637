"""verl's registry, manager and workers on a real Ray, with actors and rollouts on two hosts."""

import sys
from pathlib import Path

import lab_verl as lab
import pytest
import torch
from omegaconf import OmegaConf
from verl.checkpoint_engine import CheckpointEngineRegistry

from ci.labs.client import Client
from ci.labs.network import Network, wait_until
from ci.labs.pythons import client_environ
from ci.labs.ray_cluster import start_ray
from ci.manual import block

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def client():
    overrides = block("integrations.md", "custom_backend_module").lines
    config = OmegaConf.from_dotlist([line.lstrip("+") for line in overrides])
    settings = OmegaConf.to_container(config.actor_rollout_ref.rollout.checkpoint_engine)
    settings["update_weights_bucket_megabytes"] = 1
    settings["engine_kwargs"]["ferrule"]["preserve_dtype_keys"] = ["router"]
    here = Path(__file__).parent
    with Network(["one", "two"]) as network:
        env = start_ray(network, network.hosts, Path(sys.executable))
        with Client(network.client, [here], env) as client:
            client.actor_host = client.call(lab.start, settings, client_environ(here)["PYTHONPATH"])
            yield client


def sync(client, step):
    """Returns the bytes that entered the rollouts' host, as a share of the weights' size."""
    expected = {
        name: tensor if name in ("router", "count") else tensor.bfloat16()
        for name, tensor in lab.weights_at(step).items()
    }
    reports = client.call(lab.update, step)
    assert len(reports) == 2
    for weights, _, _, host in reports:
        assert list(weights) == list(expected) and host != client.actor_host
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    return sum(report[2] for report in reports) / sum(t.nbytes for t in expected.values())


def test_a_host_gets_the_weights_once_and_then_only_the_changes(client):
    assert 1 <= sync(client, 1) < 1.05
    assert sync(client, 2) < 0.05
    assert sync(client, 3) < 0.05


def test_an_update_that_fails_delivers_nothing_and_the_next_is_whole(client):
    sync(client, 4)
    client.call(lab.update, -5)
    wait_until(lambda: all(error for _, error, *_ in client.call(lab.reports)), "both errors")
    for weights, error, *_ in client.call(lab.reports):
        assert weights["count"] == 4 and "a fault in the gather" in error
    sync(client, 6)


def test_the_model_may_change_its_layout(client):
    sync(client, 10)


def test_rollouts_follow_actors_that_were_restarted(client):
    sync(client, 1)
    client.call(lab.start_actors)
    sync(client, 2)


@pytest.mark.parametrize("name", ["bf16", "int8", "nn"])
def test_a_wrong_dtype_is_refused_at_once(name):
    import ferrule.integrations.verl  # noqa: F401

    with pytest.raises(ValueError, match="such as 'bfloat16'"):
        CheckpointEngineRegistry.new("ferrule", bucket_size=1, transfer_dtype=name)
