"""Finds why installed native packages cannot load, without importing them.

`packages` lists what is installed, `process` follows the dynamic loader, `examine` decides which
failures matter, and `causes` puts each into words.
"""

from ferrule_tools.doctor.examine import Diagnosis, examine
from ferrule_tools.doctor.packages import Python

__all__ = ["Diagnosis", "Python", "examine"]
