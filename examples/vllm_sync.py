"""Two FSDP2 trainers take AdamW steps, and a vLLM server pulls the weights after each.

The server must then generate the same greedy tokens as transformers does with those weights. In
bfloat16 their rounding differs, so start it with `--dtype float32`. docs/vllm.md has the command.
The trainers run on the CPU, and need transformers and torch 2.7 or later, but not vLLM.

    FERRULE_KEY_FILE=store.key python examples/vllm_sync.py MODEL URL [STEPS]
"""

import json
import sys
from urllib.request import Request, urlopen

from ferrule import store
from ferrule.actor import Actor, current_rank, endpoint, setup_torch_elastic_env, this_host
from ferrule.integrations.vllm import update_servers

PROMPT = (
    "A ferrule is the metal ring on the handle of a tool, or at the tip of a walking stick. It "
    "keeps the wood from splitting, and on a paint brush it holds the bristles. The word comes from"
)
#: What the trainers teach the model to say next, at each step in turn.
ENDINGS = [" Latin, and means a small bracelet.", " an old French name for a ring of iron."]
NEW_TOKENS = 8


class Trainer(Actor):
    def __init__(self, model):
        import torch
        import transformers
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo")
        transformers.logging.disable_progress_bar()
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = load(model, dtype=torch.float32)
        self.reference = load(model, dtype=torch.float32) if current_rank().rank == 0 else None
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        for layer in self.model.model.layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self.optimiser = torch.optim.AdamW(self.model.parameters())

    @endpoint
    def step(self, version, learning_rate):
        """Trains, and publishes this rank's shards."""
        import torch

        text = PROMPT + ENDINGS[version % len(ENDINGS)] * (1 + current_rank().rank)
        tokens = self.tokenizer(text, return_tensors="pt").input_ids
        self.model(tokens, labels=tokens).loss.backward()
        self.optimiser.param_groups[0]["lr"] = learning_rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        store.put_state_dict(self.model.state_dict(), "policy", torch.bfloat16, version).get()

    @endpoint
    def generate(self):
        """On rank 0: the prompt's tokens, and what transformers says next. It skips the store."""
        import torch

        with torch.no_grad():
            for name, shard in self.model.named_parameters():
                weight = shard.full_tensor().bfloat16()
                if self.reference is not None:
                    self.reference.get_parameter(name).copy_(weight)
            if self.reference is None:
                return None
            prompt = self.tokenizer(PROMPT).input_ids
            tokens = list(prompt)
            for _ in range(NEW_TOKENS):
                logits = self.reference(torch.tensor([tokens]), logits_to_keep=1).logits
                tokens.append(int(logits.argmax()))
        return prompt, tokens[len(prompt) :]

    def __cleanup__(self, error):
        import torch

        torch.distributed.destroy_process_group()


def complete(url, prompt):
    """The server's answer for the greedy continuation of `prompt`."""
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body = json.dumps({"prompt": prompt, "max_tokens": NEW_TOKENS, **options}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urlopen(request, timeout=600) as response:
        return json.load(response)


def main(model, url, steps="3"):
    procs = this_host().spawn_procs({"ranks": 2}, name="trainers")
    setup_torch_elastic_env(procs).get()
    store.initialize(mesh=procs).get()
    trainers = procs.spawn("trainers", Trainer, model)
    for version in range(1, int(steps) + 1):
        trainers.step.call(version, 2e-4).get()
        update_servers(url, "policy", version).get()

        prompt, expected = trainers.generate.call().get().values()[0]
        answer = complete(url, prompt)["choices"][0]
        if answer["token_ids"] != expected:
            sys.exit(f"version {version}: vLLM gave {answer['token_ids']}, and not {expected}")
        print(f"version {version}: vLLM and transformers both say {answer['text']!r}")
    store.shutdown().get()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
