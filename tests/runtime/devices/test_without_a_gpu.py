"""GPU calls where there is no NVIDIA driver, and devices that it could not serve anyway."""

import os

import pytest

from ferrule import FerruleError
from ferrule.actor import this_host, this_proc
from ferrule.buffer import RDMABuffer, TCPBuffer
from ferrule.collective import Communicator

no_gpu = pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no GPU")
NO_DRIVER = r"NVIDIA's driver (library cannot be loaded \(libcuda\.so\.1|finds no GPU)"


def claiming(torch, kind, tensor):
    """The tensor, saying that it is on a device of that kind."""

    class Elsewhere(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cpu, device = False, torch.device(kind, 0)

    return tensor.as_subclass(Elsewhere)


@no_gpu
@pytest.mark.torch
def test_a_cuda_tensor_names_the_missing_driver(torch):
    tensor = claiming(torch, "cuda", torch.zeros(2))
    with TCPBuffer(bytearray(8)) as handle:
        for use in (RDMABuffer, handle.read_into, handle.write_from):
            with pytest.raises(FerruleError, match=NO_DRIVER):
                use(tensor)


@pytest.mark.torch
@pytest.mark.parametrize(("kind", "name"), [("cuda", "ROCm"), ("xla", "xla")])
def test_another_makers_device_is_staged_but_never_registered(torch, monkeypatch, kind, name):
    if kind == "cuda":
        monkeypatch.setattr(torch.version, "hip", "6.2")
        monkeypatch.delattr(torch.cuda, "current_stream")
    values = torch.arange(6.0).view(2, 3)
    with pytest.raises(ValueError, match=f"on a {name} device cannot be a buffer"):
        RDMABuffer(claiming(torch, kind, values))
    held, back = torch.zeros(3, 2), torch.zeros(2, 3)
    with TCPBuffer(held) as handle:
        handle.write_from(claiming(torch, kind, values.t())).get()
        handle.read_into(claiming(torch, kind, back.t())).get()
    assert torch.equal(held, values.t()) and torch.equal(back, values)


@no_gpu
def test_a_communicator_names_the_missing_driver():
    refusal = pytest.raises(FerruleError, match=f"Rank 0 cannot join.*{NO_DRIVER}")
    with this_host().spawn_procs({"gpus": 2}) as procs, refusal:
        Communicator.create(procs).get()


@pytest.mark.parametrize(
    ("meshes", "options", "words"),
    [
        (lambda proc: [], {}, "one or more meshes"),
        (lambda proc: [[proc]], {}, "one or more meshes"),
        (lambda proc: [proc, proc], {}, "overlap"),
        (lambda proc: [proc], {"gpus": [0, 1]}, "each of the 1 ranks"),
        (lambda proc: [proc], {"gpus": ["cuda:0"]}, "one GPU's number"),
        (lambda proc: [proc], {"timeout": -1}, "timeout must be"),
    ],
)
def test_a_communicators_arguments_are_checked(meshes, options, words):
    with pytest.raises(FerruleError, match=words):
        Communicator.create(*meshes(this_proc()), **options)
