"""The script that an agent or a proc starts with.

It loads the Ferrule that it is part of, and the matching cloudpickle, without putting the folder
that holds them on the path: that may be another Python's site-packages.
"""

import gc
import os
import sys


class _Finder:
    def __init__(self) -> None:
        self.homes = [os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))]

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in ("ferrule", "cloudpickle"):
            return None
        return sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, self.homes)


def main() -> None:
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    finder = _Finder()
    sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
    # Imports make no garbage, and looking for it is a tenth of the time to start and to exit.
    gc.disable()
    from ferrule.alloc._proc_main import run_proc

    gc.freeze()
    gc.enable()
    if sys.argv[1] == "proc":
        run_proc(finder.homes)
    else:
        from ferrule.alloc._agent_main import run_agent

        run_agent()


if __name__ == "__main__":
    main()
