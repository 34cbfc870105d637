"""Hosts from a real Ray of two nodes and a head. Only the lab's client ever imports Ray."""

import lab_actors
import lab_client as lab
import pytest
from engine_suite import Engine, EngineSuite
from lab_docs import run_program

from ci.labs.network import wait_until
from ci.labs.pythons import host_python
from ci.labs.ray_cluster import start_ray
from ci.manual import block


@pytest.fixture(scope="module")
def network():
    with lab.bare_network(["a", "b"]) as network:
        python = host_python(network.folder / "python")
        network.client.environ.update(start_ray(network, network.hosts, python))
        yield network


@pytest.fixture(scope="module")
def engine():
    return Engine("Ray", (2,), {}, {})


@pytest.fixture(scope="module")
def driver(network):
    with lab.client_of(network) as client:
        yield client


def groups():
    """The state and the bundles of each placement group that has not been removed."""
    import ray

    ray.init(address="auto", ignore_reinit_error=True, logging_level="CRITICAL")
    table = ray.util.placement_group_table().values()
    return [(g["state"], list(g["bundles"].values())) for g in table if g["state"] != "REMOVED"]


def wait_until_released(driver):
    wait_until(lambda: not driver.call(groups), "the placement group to be removed")


class TestRay(EngineSuite):
    @pytest.fixture(autouse=True)
    def _watcher(self, driver):
        self.driver = driver

    def check_released(self, network):
        wait_until_released(self.driver)


def test_a_wait_for_resources_is_shown_and_can_be_given_up(driver):
    driver.call(lab.allocate, "Ray", 2, cpus_per_node=2, resources={"absent": 1})
    wait_until(lambda: "waiting for Ray to place 2 bundles" in driver.output(), "the reason")
    assert driver.call(groups) == [("PENDING", [{"CPU": 2, "absent": 1}] * 2)]
    driver.call(lab.shutdown)
    wait_until_released(driver)


def use_own_group():
    import ray

    groups()
    group = ray.util.placement_group([{"CPU": 3}])
    assert lab.start("Ray", placement_group=group) in (["a"], ["b"])
    assert lab.on_all(lab_actors.environment, "OMP_NUM_THREADS") == ["3"]
    lab.shutdown()
    assert groups() == [("CREATED", [{"CPU": 3}])]
    ray.util.remove_placement_group(group)


def test_the_users_own_placement_group_is_used_and_kept(driver):
    driver.call(use_own_group)


def test_a_node_that_cannot_run_it_is_named_and_the_group_is_removed(driver):
    error = driver.call(lab.failure_of, "Ray", 1, python="/absent/python")
    assert "\na: " in error or "\nb: " in error
    assert "/absent/python" in error
    wait_until_released(driver)


def test_the_docs_program_runs_and_its_procs_see_their_gpus(network, driver):
    assert "0,1 0,1 0,1 0,1" in run_program(network, block("ray.md", "Ray(2"))
    wait_until_released(driver)
