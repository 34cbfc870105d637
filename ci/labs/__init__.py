"""Test labs: real servers and devices, each started by a test and gone after it."""

import os
import shutil

#: Servers live in sbin, which a user's PATH may lack.
PATH = os.pathsep.join(["/usr/sbin", "/usr/bin", "/sbin", "/bin"])


class LabUnavailable(Exception):
    """This machine cannot run the lab. Its tests are skipped, or in CI fail."""


def require(program: str, package: str) -> str:
    """The path of a program that a lab needs, and the Debian package that has it."""
    found = shutil.which(program, path=PATH) or shutil.which(program)
    if found is None:
        raise LabUnavailable(f"{program} is missing: apt-get install {package}")
    return found
