"""What the vLLM tests run on the trainers' host. It extends examples/vllm_sync.py."""

import json
from urllib.request import Request, urlopen

import vllm_sync

from ferrule import store
from ferrule.actor import current_rank, endpoint, setup_torch_elastic_env, this_host
from ferrule.integrations.vllm import UpdateError, update_servers

held = {}


class Trainer(vllm_sync.Trainer):
    @endpoint
    def run(self, function, *args):
        return function(self, *args)


def make_tiny_qwen3(folder, tokenizer):
    import torch
    import transformers

    torch.manual_seed(0)
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 2}
    config = transformers.Qwen3Config(
        vocab_size=len(words),
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        **sizes,
    )
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    words.save_pretrained(folder)


def start(model, code):
    """`code` is the manual's, which starts the store."""
    procs = this_host().spawn_procs({"ranks": 2})
    setup_torch_elastic_env(procs).get()
    held["manual"] = {"store": store, "trainer_procs": procs}
    exec(code, held["manual"])
    held.update(trainers=procs.spawn("trainers", Trainer, model), version=0)


def _change_and_run(trainer, code, step):
    import torch

    with torch.no_grad():
        trainer.model.lm_head.weight.neg_()
    exec(code, {"store": store, "torch": torch, "model": trainer.model, "step": step})


def follow_the_manual(on_every_rank, in_one_process, url):
    held["version"] += 1
    held["trainers"].run.call(_change_and_run, on_every_rank, held["version"]).get()
    exec(in_one_process, held["manual"] | {"URL": url, "step": held["version"]})
    return held["version"]


def step(learning_rate):
    """Publishes a version, and returns its number."""
    held["version"] += 1
    held["trainers"].step.call(held["version"], learning_rate).get()
    return held["version"]


def expected():
    return held["trainers"].generate.call().get().values()[0]


def update(servers, key="policy", version=None):
    return update_servers(servers, key, version).get()


def failed_update(servers, key="policy", version=None):
    try:
        update(servers, key, version)
    except UpdateError as error:
        return {server: str(reason) for server, reason in error.failures.items()}


def complete(url, prompt):
    """The tokens, and how many of the prompt's came from the prefix cache."""
    answer = vllm_sync.complete(url, prompt)
    details = answer["usage"].get("prompt_tokens_details") or {}
    return answer["choices"][0]["token_ids"], details.get("cached_tokens", 0)


def ask(url, route, **body):
    """A GET, or with a body a POST. Returns the status and the answer."""
    data = json.dumps(body).encode() if body else None
    request = Request(f"{url}/{route}", data, {"Content-Type": "application/json"})
    try:
        with urlopen(request, timeout=600) as response:
            return response.status, json.load(response)
    except OSError as error:
        return error.code, error.read().decode()


def put_altered(key, drop=None, prefix="", widen=None):
    weights = {prefix + name: value for name, value in store.get("policy").get().items()}
    weights.pop(drop, None)
    if widen:
        weights[widen] = weights[widen].repeat(2, 1)
    store.put(key, weights).get()


def cut_the_next_pull(url):
    assert ask(url, "collective_rpc", method="fail_after_the_next_pull")[0] == 200


def update_during_generation(url, prompt, version):
    """Streams a long answer, and updates the server after its first token."""
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
    body = json.dumps({"prompt": prompt, "max_tokens": 300, **options}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    tokens = []
    with urlopen(request, timeout=600) as response:
        for line in response:
            if line.startswith(b"data: {"):
                if not tokens:
                    update(url, version=version)
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
    return tokens


def _continue(trainer, tokens, count):
    import torch

    if trainer.reference is not None:
        with torch.no_grad():
            logits = trainer.reference(torch.tensor([tokens[:-1]]), logits_to_keep=count).logits
        return logits[0].argmax(-1).tolist()


def predicted(tokens, count):
    """What the weights of the last `expected()` would say in the last `count` places."""
    return held["trainers"].run.call(_continue, tokens, count).get().values()[0]


def _send_through_factory(trainer, code, url, wrapped):
    import torch
    from vllm.distributed.weight_transfer import ModuleSource

    class OwnSource(ModuleSource):
        """Ferrule knows nothing of a subclass, and so takes what it yields."""

    if wrapped:
        code = code.replace("ModuleSource(model)", "OwnSource(model)")
    names = {"model": trainer.model, "rank": current_rank().rank, "torch": torch, "URL": url}
    names["OwnSource"] = OwnSource
    with torch.no_grad():
        trainer.model.lm_head.weight.neg_()
    exec(code, names)
    return names["engine"].version


def send_through_factory(code, url, wrapped):
    """Changes the weights, and runs the manual's code on each trainer."""
    versions = held["trainers"].run.call(_send_through_factory, code, url, wrapped).get().values()
    (held["version"],) = set(versions)
    return held["version"]


def _parameters(model):
    from safetensors.torch import save

    return save({name: value.detach().clone() for name, value in model.named_parameters()})


def _move(model):
    model.model.norm.weight.data = model.model.norm.weight.data.clone()


def run_offline(model, code, options):
    """Runs the manual's code on a bfloat16 `vllm.LLM`. Returns its state before and after."""
    import torch
    import vllm
    from safetensors.torch import load, load_file

    llm = vllm.LLM(
        model, weight_transfer_config={"backend": "ferrule"}, enforce_eager=True, **options
    )

    def state():
        return load(llm.apply_model(_parameters)[0])

    store.initialize().get()
    original, states = load_file(f"{model}/model.safetensors"), [state()]
    for weights in {name: value + 1 for name, value in original.items()}, original:
        store.put_state_dict(weights, "policy").get()
        exec(code, {"llm": llm, "store": store})
        states.append(state())
        llm.apply_model(_move)
    first, shifted, last = states
    return [
        [name for name in first if not torch.equal(first[name] + 1, shifted[name])],
        [name for name in first if not torch.equal(first[name], last[name])],
    ]
