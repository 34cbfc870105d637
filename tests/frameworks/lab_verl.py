"""What the verl test runs in Ray: verl's own manager and workers, around a small actor."""

import socket
from types import SimpleNamespace

import ray
import torch
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.distributed import initialize_global_process_group_ray
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

held = {}


def weights_at(step):
    """Each step changes 1% of the large tensors. From step 10 the model has another layout."""
    generator = torch.Generator().manual_seed(0)
    weights = {"norm": torch.full((7,), step / 3), "count": torch.tensor(step)}
    for layer in range(5 if step < 10 else 3):
        rows = 1024 if layer == 2 else 200
        weights[f"layers.{layer}"] = tensor = torch.randn(rows, 512, generator=generator)
        tensor.view(-1)[::100] += step
    return weights | {"router": torch.full((2, 3), 1 / 3).t()}


class Actor(Worker):
    """It makes and calls its engine as verl's `ActorRolloutRefWorker` does."""

    def __init__(self, config):
        super().__init__()
        initialize_global_process_group_ray(timeout_second=None, backend="cpu:gloo")
        import_external_libs(config.custom_backend_module)
        self.engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs[config.backend],
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps, mode):
        def gathered():
            for name, tensor in weights_at(abs(global_steps)).items():
                if global_steps < 0 and name == "layers.4":
                    raise OSError("a fault in the gather")
                torch.distributed.barrier()
                yield name, tensor
                tensor.zero_()

        return await self.engine.send_weights(gathered(), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def host(self):
        return socket.gethostname()


class Recorder:
    """In the place of the adapter to an inference server, which needs a GPU."""

    async def update_weights(self, weights, global_steps, wire_format):
        self.error = None
        try:
            self.weights = {name: tensor async for name, tensor in weights}
        except Exception as error:
            self.error = str(error)
            raise


class Rollout(CheckpointEngineWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def report(self):
        recorder, moved = self.server_adapter, self.checkpoint_engine.bytes_moved
        return recorder.weights, recorder.error, moved, socket.gethostname()


async def _nothing(**options):
    pass


def _group(pool, cls, **arguments):
    with_arguments = RayClassWithInitArgs(ray.remote(cls), **arguments)
    return RayWorkerGroup(held[pool], with_arguments, device_name="cpu")


def start(settings, path):
    ray.init(runtime_env={"env_vars": {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "eth0"}})
    held["config"] = config = CheckpointEngineConfig(**settings)
    for pool in "actors", "rollouts":
        held[pool] = RayResourcePool([2], use_gpu=False, name_prefix=pool, max_colocate_count=2)
    rollout_config = RolloutConfig(name="vllm", checkpoint_engine=config)
    held["rollout"] = _group(
        "rollouts",
        Rollout,
        rollout_config=rollout_config,
        model_config=None,
        server_adapter=Recorder(),
    )
    return start_actors()


def start_actors():
    """Ends the last ones. Returns the new ones' host."""
    for worker in held["manager"].actor_wg.workers if "manager" in held else ():
        ray.kill(worker)
    steps = "abort_all_requests", "release_kv_cache", "resume_kv_cache", "resume_generation"
    replica = SimpleNamespace(workers=held["rollout"].workers, **dict.fromkeys(steps, _nothing))
    actors = _group("actors", Actor, config=held["config"])
    held["manager"] = CheckpointEngineManager(held["config"], actors, [replica])
    return actors.host()[0]


def update(step):
    """With a negative step, the actor fails part of the way. Returns each rollout's report."""
    try:
        held["manager"].update_weights(step)
    except ray.exceptions.RayTaskError:
        if step > 0:
            raise
    return reports()


def reports():
    return held["rollout"].report()
