"""Makes a whole release: the sdist, and from it a tested wheel for each Python and CPU.

cibuildwheel   reads [tool.cibuildwheel]
unsupported    names the keys of that table which are not honoured
plan           chooses the cells, and how each is built and tested
runner         builds, tests and delivers
testing        runs the project's tests on one installed wheel
emulation      a Python for the other CPU, under qemu
reports        the grid and the JSON
"""

from ferrule_tools.release.plan import Cell, Plan, Request, plan_release
from ferrule_tools.release.runner import Outcome, Release, release

__all__ = ["Cell", "Outcome", "Plan", "Release", "Request", "plan_release", "release"]
