import re
from pathlib import Path

import probe
import torch

torch.ops.load_library(probe.OPERATORS)
for count in (3, 1, 5):
    torch.set_num_threads(count)
    assert torch.ops.probe.threads() == count
(runtime,) = set(re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))
print("the one OpenMP is", Path(runtime).name)
