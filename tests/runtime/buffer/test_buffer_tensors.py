"""torch tensors and numpy arrays, on every backend."""

import mmap
import pickle
import warnings

import pytest
from buffer_peers import pattern

from ferrule import FerruleError
from ferrule.buffer import (
    BufferDroppedError,
    RangeError,
    RDMAAction,
    RDMABuffer,
    ReadOnlyError,
    stats,
)

np = pytest.importorskip("numpy")


def _bytes(torch, tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return bytes(flat.view(torch.uint8).tolist())


def test_every_dtype(torch, peer, register):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    moved = 0
    with peer.offer(96) as theirs, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in sorted(dtypes, key=str):
            if str(dtype).startswith(("torch.qint", "torch.quint")):
                continue
            memory = torch.zeros(96, dtype=torch.uint8)
            tensor = memory.view(dtype).view(2, -1)
            theirs.read_into(tensor).get()
            assert bytes(memory.tolist()) == pattern(96), dtype
            assert peer.read(register(tensor)) == pattern(96), dtype
            moved += 1
    assert moved >= 12


def _complex(torch):
    return torch.complex(torch.arange(1.0, 7), torch.arange(11.0, 17)).reshape(2, 3)


VIEWS = {
    "offset": lambda torch: torch.arange(20.0)[5:11],
    "0-d": lambda torch: torch.tensor(2.5),
    "empty": lambda torch: torch.empty(0, 3),
    "parameter": lambda torch: torch.nn.Parameter(torch.arange(6.0)),
    "transposed": lambda torch: torch.arange(12.0).reshape(3, 4).t(),
    "sliced": lambda torch: torch.arange(60).reshape(3, 4, 5)[1:, ::2, 1:4],
    "expanded": lambda torch: torch.arange(3.0).expand(4, 3),
    "conj": lambda torch: _complex(torch).conj(),
    "neg": lambda torch: _complex(torch).conj().imag,
    "transposed conj": lambda torch: _complex(torch).conj().t(),
}
FIXES = {
    "transposed": "contiguous()",
    "sliced": "contiguous()",
    "expanded": "contiguous()",
    "conj": "resolve_conj()",
    "neg": "resolve_neg()",
    "transposed conj": "resolve_conj()",
}


@pytest.mark.parametrize("kind", VIEWS)
def test_views_give_the_right_values(torch, peer, register, kind):
    view = VIEWS[kind](torch)
    values = view.detach().resolve_conj().resolve_neg().clone()
    data = _bytes(torch, values)
    with peer.offer(len(data)) as theirs:
        theirs.write_from(view).get()
        assert peer.contents(theirs) == data
        if kind == "expanded":
            with pytest.raises(ValueError, match="share memory"):
                theirs.read_into(view)
        else:
            view.detach().zero_()
            theirs.read_into(view).get()
            assert torch.equal(view.detach().resolve_conj().resolve_neg(), values)
    if kind in FIXES:
        with pytest.raises(FerruleError) as refusal:
            register(view)
        assert FIXES[kind] in str(refusal.value)
    else:
        assert peer.read(register(view)) == data


def test_a_conj_dst_in_a_batch(torch, register):
    values, dst = _complex(torch), torch.zeros(2, 3, dtype=torch.complex64).conj()
    RDMAAction().read_remote(dst, register(values)).submit().get()
    assert torch.equal(dst.resolve_conj(), values)


def test_a_large_transposed_tensor(torch, peer):
    source, back = torch.arange(700 * 900).reshape(700, 900), torch.zeros(700, 900).long()
    with peer.offer(700 * 900 * 8) as theirs:
        theirs.write_from(source.t()).get()
        assert peer.contents(theirs) == np.arange(700 * 900).reshape(700, 900).T.tobytes()
        theirs.read_into(back.t()).get()
    assert torch.equal(back, source)


def test_a_file_mapped_tensor(torch, peer, register, tmp_path):
    (tmp_path / "file").write_bytes(pattern(64))
    handle = register(torch.from_file(str(tmp_path / "file"), True, 16, dtype=torch.int32))
    assert peer.read(handle) == pattern(64)
    peer.write(handle, pattern(64, 1))
    assert (tmp_path / "file").read_bytes() == pattern(64, 1)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_tensor_over_a_read_only_mapping_is_never_written(torch, peer, register, tmp_path):
    (tmp_path / "file").write_bytes(pattern(64))
    with open(tmp_path / "file", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensor = torch.frombuffer(memoryview(mapping), dtype=torch.complex64)
    handle = register(tensor)
    assert peer.read(handle) == pattern(64)
    with pytest.raises(ReadOnlyError):
        peer.write(handle, bytes(64))
    for dst in (tensor, tensor.conj()):
        with pytest.raises(ReadOnlyError, match="dst is read-only"):
            handle.read_into(dst)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_handle_in_use_treats_small_tensors_as_a_new_one_does(torch, peer, tmp_path):
    """After its first transfer, a handle on `local` takes a shortcut."""
    (tmp_path / "file").write_bytes(bytes(64))
    with open(tmp_path / "file", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    values = torch.arange(8) * (1 + 2j)
    with peer.offer(64) as handle:
        handle.read_into(bytearray(1)).get()
        handle.write_from(values.conj()).get()
        for dst in (torch.zeros_like(values), torch.zeros_like(values).conj()):
            version = dst._version
            handle.read_into(dst).get()
            assert torch.equal(dst, values.conj()) and dst._version > version
        handle.read_into(transposed := torch.zeros(2, 4, dtype=values.dtype).T).get()
        assert torch.equal(transposed.flatten(), values.conj())
        with pytest.raises(ReadOnlyError, match="dst is read-only"):
            handle.read_into(torch.frombuffer(memoryview(mapping), dtype=torch.uint8))
        for offset in (1, -1):
            with pytest.raises(RangeError):
                handle.read_into(values, offset)
    with pytest.raises(BufferDroppedError):
        handle.read_into(values).get()


def test_a_buffer_holds_its_tensors_storage(torch, peer, register):
    tensor = torch.full((1 << 18,), 7, dtype=torch.uint8)
    handle = register(tensor)
    tensor.data = torch.zeros(1)
    del tensor
    assert peer.read(handle) == b"\7" * (1 << 18)


@pytest.mark.parametrize(
    "notice", [pickle.dumps, lambda h: h.read_into(bytearray(4)), lambda h: h.drop().get()]
)
def test_a_resized_storage_is_caught_and_closed(torch, peer, backend, notice):
    before, tensor = stats(), torch.ones(1000)
    handle = RDMABuffer(tensor, backend)
    sent = pickle.dumps(handle)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(FerruleError, match="resized"):
        notice(handle)
    handle.drop().get()
    with pytest.raises(BufferDroppedError):
        peer.read(pickle.loads(sent))
    assert stats() == before


def test_an_action_catches_a_dst_resized_before_submit(torch, register):
    dst = torch.zeros(4)
    action = RDMAAction().read_remote(dst, register(torch.ones(4)))
    dst.untyped_storage().resize_(0)
    with pytest.raises(FerruleError, match="resized"):
        action.submit()


ARRAYS = {
    "plain": lambda: np.arange(12.0).reshape(3, 4),
    "0-d": lambda: np.array(3),
    "empty": lambda: np.zeros((2, 0)),
    "dates": lambda: np.arange(5).astype("datetime64[s]"),
    "records": lambda: np.array([(1, 2.5), (3, 4.5)], "i1,f8"),
    "fortran": lambda: np.asfortranarray(np.arange(12).reshape(3, 4)),
    "reversed": lambda: np.arange(60, dtype=np.int16).reshape(3, 4, 5)[::-1, 1:, ::-2],
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_numpy_arrays(peer, register, kind):
    array = ARRAYS[kind]()
    with peer.offer(array.nbytes) as theirs:
        theirs.write_from(array).get()
        assert peer.contents(theirs) == array.tobytes()
        peer.write(theirs, pattern(array.nbytes))
        theirs.read_into(array).get()
        assert array.tobytes() == pattern(array.nbytes)
    if array.flags.c_contiguous:
        assert peer.read(register(array)) == array.tobytes()
    else:
        with pytest.raises(ValueError, match="Register a contiguous copy"):
            register(array)
