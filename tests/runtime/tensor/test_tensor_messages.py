"""A tensor that comes in a message behaves as the sender's does."""

import pickle
import random
import warnings

import pytest

from ferrule.actor import Actor, endpoint, this_proc

pytestmark = pytest.mark.torch


class Echo(Actor):
    @endpoint
    def echo(self, value):
        return value


@pytest.fixture(scope="module")
def send():
    actor = this_proc().spawn("echo", Echo)
    yield lambda value: actor.echo.call_one(value).get(240)
    actor.stop().get(240)


@pytest.fixture(scope="module")
def kinds(torch):
    class Tagged(torch.Tensor):
        pass

    def tagged(tensor):
        tensor = tensor.as_subclass(Tagged)
        tensor.tag = "kept"
        return tensor

    def annotated(tensor):
        tensor = tensor.detach()
        tensor.scale = torch.tensor(2.0)
        return tensor

    return {
        "plain": lambda tensor: tensor,
        "transposed": lambda tensor: tensor.T,
        "slice": lambda tensor: tensor[1:, ::2],
        "expanded": lambda tensor: tensor[:1].expand(3, -1),
        "empty": lambda tensor: tensor[:0],
        "scalar": lambda tensor: tensor[0, 0],
        "conj": lambda tensor: tensor.conj(),
        "sparse": lambda tensor: tensor.float().to_sparse(),
        "parameter": lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point()),
        "leaf": lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()),
        "subclass": tagged,
        "annotated": annotated,
    }


def facts(tensor):
    attributes = {name: str(value) for name, value in vars(tensor).items()}
    described = type(tensor).__name__, tensor.dtype, tensor.layout, tensor.requires_grad
    return *described, tensor.shape, tensor.detach().to_dense().tolist(), attributes


@pytest.mark.parametrize("seed", range(25))
def test_random_tensors_arrive_as_by_plain_pickle(send, kinds, torch, seed):
    import cloudpickle

    chance = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
    bases = [(torch.randn(3, 4) * 3).to(chance.choice(dtypes)) for _ in range(2)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = [kinds[name](chance.choice(bases)) for name in chance.choices(list(kinds), k=6)]
        expected, got = pickle.loads(cloudpickle.dumps(value)), send(value)
    assert list(map(facts, got)) == list(map(facts, expected)) == list(map(facts, value))


def test_tied_tensors_stay_tied(send, kinds, torch):
    weight = torch.nn.Parameter(torch.zeros(2, 3))
    tied = [weight, weight.detach(), kinds["subclass"](weight.detach())]
    *got, other = send([*tied, weight.detach().clone()])
    got[1].add_(1)
    assert [tensor.sum().item() for tensor in (*got, other)] == [6, 6, 6, 0]
    assert [tensor.requires_grad for tensor in got] == [True, False, False]


def test_a_view_of_a_subclass_brings_only_its_own_elements(send, kinds, torch):
    got = send(kinds["subclass"](torch.arange(1e6)[5:8]))
    assert (got.tolist(), got.tag, got.untyped_storage().nbytes()) == ([5, 6, 7], "kept", 12)


def test_a_tensors_attributes_may_refer_to_it(send, torch):
    tensor = torch.ones(2)
    tensor.itself = tensor
    got = send(tensor)
    assert got.itself is got


@pytest.mark.parametrize("elements", [4, 2 << 20])
def test_a_tensor_owns_its_storage(send, torch, elements):
    got = send(torch.ones(elements)).detach_().resize_(2 * elements)
    assert got[:elements].sum() == elements
    got.untyped_storage().resize_(0)
    assert got.untyped_storage().nbytes() == 0


def test_a_collectives_result_is_waited_for(send, torch, monkeypatch):
    collectives = pytest.importorskip("torch.distributed._functional_collectives")
    if torch.__version__.startswith("2.0."):
        pytest.skip("needs torch 2.1, for AsyncCollectiveTensor")
    unfilled = torch.zeros(3)
    monkeypatch.setattr(collectives, "wait_tensor", lambda tensor: tensor.fill_(7))
    got = send(collectives.AsyncCollectiveTensor(unfilled))
    assert (type(got), got.tolist()) == (torch.Tensor, [7, 7, 7])
