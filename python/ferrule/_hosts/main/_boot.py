"""The script that an agent, a proc or a template starts with.

It loads the Ferrule that it is part of, and the matching cloudpickle, without putting the folder
that holds them on the path: that may be another Python's site-packages.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder


class _Finder:
    def __init__(self) -> None:
        #: Where the two packages are looked for. A proc adds its spawner's `sys.path`.
        self.homes = [os.path.abspath(__file__).removesuffix("/ferrule/_hosts/main/_boot.py")]

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in ("ferrule", "cloudpickle"):
            return None
        return PathFinder.find_spec(name, self.homes)


def main() -> None:
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    finder = _Finder()
    sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
    if sys.argv[1] == "module":
        import_module(sys.argv[2]).main()
        return
    if sys.argv[1] == "template":
        from ferrule._hosts.main._template import run_template

        return run_template(finder.homes)
    from ferrule._hosts.main import run_agent, run_proc

    if sys.argv[1] == "proc":
        run_proc(finder.homes)
    else:
        run_agent()


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    # multiprocessing has spawned this process from a proc, and runs this in place of the script.
    sys.meta_path.append(_Finder())  # type: ignore[arg-type]

    def __getattr__(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        from ferrule._hosts.main import script_global

        return script_global(name)
