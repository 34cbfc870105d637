"""The newer side of the mixed job. It is importable, so it needs no pickled code."""

import sys

from store_kit import Store, distribute, join_group

from ferrule.actor import Actor, current_rank, endpoint


class Reader(Actor):
    def __init__(self, group_file):
        join_group(group_file, current_rank().rank, 2)

    @endpoint
    def versions(self):
        import torch

        return sys.version_info[:2], str(torch.__version__)

    @endpoint
    def pull(self, name):
        import torch

        mine = {"w": distribute(torch.zeros(7, 6), (2,), (1,))}
        store = Store(name)
        store.get_state_dict("model", mine, strict=False)
        got = store.get_state_dict("model")
        if current_rank().rank == 0:
            store.put_state_dict({key: value * 2 for key, value in got["rest"].items()}, "reply")
        return mine["w"].to_local().tolist(), got["step"]
