"""The bridge on real torch tensors."""

import gc
import struct
import subprocess
import sys
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import FerruleError
from ferrule._native.tensor import copy, describe, empty, from_buffer, is_tensor, plain


def test_asking_about_other_objects_never_imports_torch():
    code = """
import sys
from ferrule._native.tensor import describe, is_tensor
assert not is_tensor(object()) and describe(b"ab").nbytes == 2
assert "torch" not in sys.modules and "numpy" not in sys.modules
sys.modules["torch"] = None
assert not is_tensor(1)
from ferrule._native.tensor import empty
try:
    empty([1], "uint8")
except RuntimeError as error:
    print(error)
"""
    assert "pip install torch" in subprocess.check_output([sys.executable, "-c", code], text=True)


@given(st.data())
def test_the_description_agrees_with_torch(torch, data):
    shape = data.draw(st.lists(st.integers(0, 4), max_size=4))
    tensor = torch.zeros(shape, dtype=data.draw(st.sampled_from([torch.bool, torch.bfloat16])))
    steps = st.builds(slice, st.integers(0, 2), st.none(), st.integers(1, 2))
    tensor = tensor[tuple(data.draw(steps) for _ in shape)]
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
    view, size = describe(tensor, writable=True), tensor.element_size()
    assert (view.device, view.device_index) == ("cpu", -1)
    assert (f"torch.{view.dtype}", view.shape) == (str(tensor.dtype), tuple(tensor.shape))
    assert view.strides == tuple(step * size for step in tensor.stride())
    assert (view.nbytes, view.contiguous) == (tensor.numel() * size, tensor.is_contiguous())
    assert view.address == tensor.data_ptr() or view.nbytes == 0


def test_every_dtype_of_this_torch_can_be_made_and_described(torch):
    names = {str(d)[6:] for d in vars(torch).values() if isinstance(d, torch.dtype)}
    names = {name for name in names if not name.startswith("q")}
    assert {"bfloat16", "bool", "complex64"} <= names
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in names:
            view = describe(empty((2, 3), name))
            assert (view.dtype, view.nbytes) == (name, 6 * view.itemsize)
            assert describe(from_buffer(view.memory(), name, (3, 2))).address == view.address


def fake(torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        return torch.ones(4)


def wrapper(torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    return torch.Tensor._make_wrapper_subclass(Wrapper, (4,))


def shrunk(torch, size):
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(size)
    return tensor


UNREAL = [
    ("meta", lambda torch: torch.ones(4, device="meta")[1:]),
    ("fake", fake),
    ("sparse_coo", lambda torch: torch.eye(2).to_sparse()),
    ("sparse_csr", lambda torch: torch.eye(2).to_sparse_csr()),
    ("freed storage", lambda torch: shrunk(torch, 0)),
    ("freed storage", lambda torch: shrunk(torch, 15)),
    ("nested", lambda torch: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
    ("quantized", lambda torch: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)),
    ("Wrapper", wrapper),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "make"), UNREAL, ids=[name for name, _ in UNREAL])
def test_what_has_no_real_memory_is_refused_by_name(torch, name, make):
    tensor = make(torch)
    assert is_tensor(tensor)
    for use in (describe, plain):
        with pytest.raises(ValueError, match=name) as caught:
            use(tensor)
        assert isinstance(caught.value, FerruleError)


def test_a_tensor_inside_vmap_is_refused(torch):
    with pytest.raises(FerruleError, match="no memory"):
        torch.vmap(describe)(torch.ones(2, 2))


def test_conj_and_neg_views_are_never_misread(torch):
    conj = torch.tensor([1 + 2j]).conj()
    neg = conj.imag
    for tensor, bit, values in ((conj, "conj", (1, -2)), (neg, "neg", (-2,))):
        with pytest.raises(ValueError, match=f"resolve_{bit}"):
            describe(tensor)
        assert getattr(describe(tensor, lazy=True), bit)
        assert describe(plain(tensor)).memory() == struct.pack(f"{len(values)}f", *values)
    copy(conj, torch.tensor([3 + 4j]))
    assert conj.tolist() == [3 + 4j]


def test_a_view_holds_the_storage_and_notices_a_resize(torch):
    tensor = torch.full((1 << 20,), 7, dtype=torch.uint8)
    view = describe(tensor)
    tensor.data = torch.zeros(1, dtype=torch.uint8)
    gc.collect()
    assert view.memory()[-1] == 7
    view = describe(tensor)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized"):
        view.check()


def test_from_buffer_shares_memory_and_keeps_the_export(torch):
    data = bytearray(struct.pack("3i", 1, 2, 3))
    scalar = from_buffer(data, "int32", (), 4)
    scalar += 40
    assert struct.unpack("3i", data) == (1, 42, 3)
    with pytest.raises(BufferError):
        data.clear()
    assert from_buffer(b"", "float16", (0, 3)).shape == (0, 3)
    with pytest.raises(ValueError, match="12 bytes"):
        from_buffer(data, "int32", (3,), 4)
    with pytest.raises(ValueError, match="no dtype"):
        from_buffer(data, "ones", (1,))


def test_copy_fills_parameters_and_inference_tensors(torch):
    with torch.inference_mode():
        inferred = torch.zeros(3, 2)
    source = torch.arange(6.0).reshape(2, 3).T
    for target in (torch.nn.Parameter(torch.zeros(3, 2)), inferred):
        copy(target, source)
        assert torch.equal(target, source)
    assert torch.is_grad_enabled()


def test_copy_neither_casts_nor_broadcasts(torch):
    target = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=r"int32.*float32"):
        copy(target, torch.ones(2, 3, dtype=torch.int32))
    with pytest.raises(ValueError, match=r"\[3\].*\[2, 3\]"):
        copy(target, torch.ones(3))
    with pytest.raises(ValueError, match="expanded"):
        copy(target[0].expand(2, 3), torch.ones(2, 3))
    assert not target.any()


def test_plain_copies_only_when_it_must(torch):
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    assert plain(weight).data_ptr() == weight.data_ptr()
    assert not plain(weight).requires_grad
    assert plain(weight.T).is_contiguous()
    assert torch.equal(plain(weight.T), weight.T)
