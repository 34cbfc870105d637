"""How much to fuzz, and how to damage bytes.

The examples are seeded. `FERRULE_FUZZ=50` runs fifty times as many, from a new seed each time.
"""

import os

from hypothesis import settings
from hypothesis import strategies as st

_TIMES = int(os.environ.get("FERRULE_FUZZ", "0"))

EDITS = st.lists(
    st.tuples(
        st.integers(0, 1 << 16),
        st.binary(min_size=1, max_size=8) | st.sampled_from([b"\0" * 8, b"\xff" * 8]),
    ),
    min_size=1,
    max_size=8,
)


def fuzz(examples):
    return settings(max_examples=examples * (_TIMES or 1), derandomize=not _TIMES)


def edited(data, edits):
    data = bytearray(data)
    for offset, new in edits:
        offset %= len(data)
        data[offset : offset + len(new)] = new
    return bytes(data)
