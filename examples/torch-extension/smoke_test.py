import torch
from softclip import softclip

x = torch.linspace(-9, 9, 100_000)
torch.testing.assert_close(softclip(x, 2.0), 2 * torch.tanh(x / 2))
print("softclip is right on torch", torch.__version__)
