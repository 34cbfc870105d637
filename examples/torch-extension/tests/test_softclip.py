import pytest
import torch
from softclip import softclip

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)
@pytest.mark.parametrize("count", [0, 1, 100_001])
def test_it_agrees_with_torch(device, count):
    x = torch.linspace(-9, 9, 2 * count, device=device)[::2]
    torch.testing.assert_close(softclip(x, 2.0), 2 * torch.tanh(x / 2))


def test_bad_input_raises():
    with pytest.raises(RuntimeError, match="x must be float32"):
        softclip(torch.arange(3), 2.0)
    with pytest.raises(ValueError, match="limit must be positive"):
        softclip(torch.ones(3), 0.0)
