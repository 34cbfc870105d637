"""Every kind of mesh shares its reshaping, so value meshes stand for all. numpy is the model."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import FerruleError
from ferrule.actor import Extent, Point, ValueMesh

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4)
bounds = st.none() | st.integers(-6, 6)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, 3, -1, -2]))


def numbered(*sizes):
    model = np.arange(np.prod(sizes)).reshape(sizes)
    return ValueMesh(Extent("abcd"[: len(sizes)], sizes), model.ravel().tolist()), model


@given(shapes, st.data())
def test_slices_of_slices_select_what_numpy_selects(sizes, data):
    mesh, model = numbered(*sizes)
    for _ in range(2):
        choices = {
            label: data.draw(st.none() | st.integers(-size, size - 1) | slices)
            for label, size in mesh.sizes.items()
        }
        dims = {label: choice for label, choice in choices.items() if choice is not None}
        model = np.asarray(model[tuple(slice(None) if c is None else c for c in choices.values())])
        if not model.size:
            with pytest.raises(IndexError, match="selects nothing"):
                mesh.slice(**dims)
            return
        mesh = mesh.slice(**dims)
        kept = [label for label, choice in choices.items() if not isinstance(choice, int)]
        assert list(mesh.sizes.items()) == list(zip(kept, model.shape, strict=True))
        assert mesh.values() == model.ravel().tolist()
        assert len(mesh) == mesh.size() == model.size


@given(shapes)
def test_points_and_items_agree_with_numpy(sizes):
    mesh, model = numbered(*sizes)
    for point, value in mesh.items():
        assert model[tuple(point.values())] == value == point.rank == mesh.item(**point)
    assert list(mesh) == mesh.items()


@given(shapes)
def test_split_undoes_flatten(sizes):
    mesh, _ = numbered(*sizes)
    all_but_one = dict(list(mesh.sizes.items())[1:])
    again = mesh.flatten("all").split(all=tuple(mesh.sizes), **all_but_one)
    assert again.items() == mesh.items()


def test_ranges_renaming_and_sizes():
    mesh, _ = numbered(2, 6)
    assert mesh.slice(a=1, b=range(1, 6, 2)).values() == [7, 9, 11]
    assert mesh.slice(a=np.int64(1), b=0).item() == 6
    assert mesh.rename(a="b", b="a").sizes == {"b": 2, "a": 6}
    assert (mesh.size("b"), mesh.size(["a", "b"])) == (6, 12)
    assert pickle.loads(pickle.dumps(mesh)).items() == mesh.items()
    assert repr(Point(7, mesh.extent)) == "{'a': 1/2, 'b': 1/6}"


@pytest.mark.parametrize(
    ("misuse", "builtin", "words"),
    [
        (lambda m: m.slice(z=0), KeyError, "no dimension 'z'"),
        (lambda m: m.slice(a=2), IndexError, "outside a dimension of size 2"),
        (lambda m: m.slice(b=range(7)), IndexError, "leaves a dimension of size 6"),
        (lambda m: m.slice(a=0.5), TypeError, "whole number"),
        (lambda m: m.slice(a=True), TypeError, "whole number"),
        (lambda m: m.slice(a=slice(0, 1, 0)), ValueError, "no valid slice"),
        (lambda m: m.split(b=("x", "y"), y=4), ValueError, "has size 6"),
        (lambda m: m.split(b=("x", "y")), ValueError, "all sizes"),
        (lambda m: m.split(b=("x", "y"), z=2), ValueError, "No split makes"),
        (lambda m: m.split(b=("a", "y"), y=2), ValueError, "Two dimensions"),
        (lambda m: m.rename(a="b"), ValueError, "Two dimensions"),
        (lambda m: m.size("z"), KeyError, "no dimension 'z'"),
        (lambda m: m.item(a=0), KeyError, "needs a coordinate"),
    ],
)
def test_misuse_is_explained(misuse, builtin, words):
    with pytest.raises(builtin, match=words) as caught:
        misuse(numbered(2, 6)[0])
    assert isinstance(caught.value, FerruleError)
