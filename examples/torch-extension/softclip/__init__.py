"""`softclip(x, limit)` is `limit * tanh(x / limit)`, for float32 tensors on a CPU or a GPU."""

import torch

from . import _C  # noqa: F401  Importing it registers the operator.

softclip = torch.ops.softclip.softclip
