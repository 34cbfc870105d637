"""Two FSDP2 trainers publish distilgpt2 after each step, and three readers pull each version.

The trainers shard every weight by rows. The readers hold columns, and must get the trainers'
logits. It runs on the CPU, and needs transformers and torch 2.7 or later.

    python examples/weight_sync.py [STEPS]
"""

import sys

from ferrule import store
from ferrule.actor import Actor, current_rank, endpoint, setup_torch_elastic_env, this_host

MODEL = "distilbert/distilgpt2"
TEXTS = ["A ferrule is the metal ring on the handle", "It keeps the wood of a tool from splitting"]
PROMPT = "The metal ring keeps"


class Rank(Actor):
    def __init__(self):
        import torch
        import transformers
        from torch.distributed.device_mesh import init_device_mesh

        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo")
        transformers.logging.disable_progress_bar()
        self.mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()

    def tokens(self, text):
        return self.tokenizer(text, return_tensors="pt").input_ids

    def __cleanup__(self, error):
        import torch

        torch.distributed.destroy_process_group()


class Trainer(Rank):
    def __init__(self):
        import torch
        from torch.distributed.fsdp import fully_shard

        super().__init__()
        for block in self.model.transformer.h:
            fully_shard(block, mesh=self.mesh)
        fully_shard(self.model, mesh=self.mesh, reshard_after_forward=True)
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    @endpoint
    def step(self, version):
        import torch

        tokens = self.tokens(TEXTS[current_rank().rank])
        self.model(tokens, labels=tokens).loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        with store.LatencyTracker() as tracker:
            store.put_state_dict(self.model.state_dict(), "policy", version=version).get()
        with torch.no_grad():
            return self.model(self.tokens(PROMPT)).logits, tracker.records


class Reader(Rank):
    def __init__(self):
        from torch.distributed.tensor import Shard, zeros

        super().__init__()
        # Empty shards, cut along each weight's last dimension.
        self.shards = {
            name: zeros(*weight.shape, device_mesh=self.mesh, placements=[Shard(weight.ndim - 1)])
            for name, weight in self.model.named_parameters()
        }
        self.shards["lm_head.weight"] = self.shards["transformer.wte.weight"]

    @endpoint
    def pull(self, version):
        import torch

        with store.LatencyTracker() as tracker:
            store.get_state_dict("policy", self.shards, version=version).get()
        # An inference engine would compute on its shards. Here they are gathered.
        with torch.no_grad():
            for name, weight in self.model.named_parameters():
                weight.copy_(self.shards[name].full_tensor())
            return self.model(self.tokens(PROMPT)).logits, tracker.records


def start(name, cls, ranks):
    procs = this_host().spawn_procs({"ranks": ranks}, name=name)
    setup_torch_elastic_env(procs).get()
    return procs, procs.spawn(name, cls)


def main(steps=3):
    trainer_procs, trainers = start("trainers", Trainer, 2)
    _, readers = start("readers", Reader, 3)
    # The readers pull one version while the trainers make the next, so two must stay readable.
    store.initialize(mesh=trainer_procs, strategy=store.LocalRankStrategy(), keep=2).get()

    import torch

    tracker, previous = store.LatencyTracker(), None
    training = trainers.step.call(1)
    for step in range(1, steps + 1):
        trained = training.get().values()
        version = store.latest("policy", newer_than=step - 1).get()
        if step < steps:
            training = trainers.step.call(step + 1)
        pulled = readers.pull.call(version).get().values()

        expected = trained[0][0]
        for logits, _ in pulled:
            torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
        moved = (
            "" if previous is None else f", {(expected - previous).abs().max():.2f} from the last"
        )
        print(f"version {version}: {len(pulled)} readers got the trainers' logits{moved}")
        previous = expected
        tracker.records += [record for _, records in trained + pulled for record in records]

    print(tracker.summary())
    print(f"{store.stats().get()['bytes_stored'] >> 20} MiB stored")
    store.shutdown().get()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
