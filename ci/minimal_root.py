"""`python -m ci.minimal_root [COMMAND...]`: runs the README's first commands as a newcomer would.

That is as a user who is not root, with an empty cache, in a new Debian that has only its essential
packages, apt and Python. The root stays after a failure, and COMMAND then runs in it instead, on
the checkout as it is now and with the cache kept.
"""

import os
import shlex
import shutil
import ssl
import subprocess
import sys
import time
from pathlib import Path

from ci.bootstrap import ROOT
from ci.manual import block
from ferrule_tools.cache import remove_tree
from ferrule_tools.errors import ToolError, UsageError, without_traceback
from ferrule_tools.progress import say, step
from ferrule_tools.sources.routes import apt_mirrors
from ferrule_tools.wheel.snapshot import take_snapshot

FOLDER = ROOT / ".nox/minimal-root"
_SUITE = "bookworm"
_USER, _ID = "newcomer", 1000
_HOME = f"/home/{_USER}"
_CHECKOUT = f"{_HOME}/ferrule"
_CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"
# How this machine reaches its registries.
_NETWORK_FILES = ("etc/hosts", "etc/pip.conf", "etc/resolv.conf")
_NETWORK_VARIABLES = (
    *("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "FERRULE_CONDA_CHANNEL"),
    *("http_proxy", "https_proxy", "no_proxy"),
)
_IS_BARE = """
test "$(id -u)" != 0 && test ! -e ~/.cache || exit 1
for program in cc gcc clang make cargo git pip pip3; do command -v $program && exit 1; done
! python3 -c 'import ensurepip' 2>/dev/null
"""


def make_root() -> None:
    remove_tree(FOLDER)
    FOLDER.parent.mkdir(exist_ok=True)
    options = ["--variant=minbase", "--include=python3,ca-certificates"]
    with step(f"install a minimal Debian {_SUITE}") as current:
        current.run(["mmdebstrap", *options, _SUITE, FOLDER, *apt_mirrors()[:1]])
        current.run(["chroot", FOLDER, "useradd", "--create-home", f"--uid={_ID}", _USER])
    for name in _NETWORK_FILES:
        if Path("/", name).exists():
            shutil.copyfile(Path("/", name), FOLDER / name)
    if trusted := ssl.get_default_verify_paths().cafile:
        shutil.copyfile(trusted, FOLDER / _CERTIFICATES)


def copy_checkout() -> None:
    """As an archive of the sources has it, with no .git. The environments in .nox are kept."""
    copy = FOLDER / _CHECKOUT.lstrip("/")
    environments, aside = copy / ".nox", copy.with_name("nox")
    if environments.exists():
        environments.rename(aside)
    take_snapshot(ROOT).copy_to(copy)
    subprocess.run(["chown", "-hR", f"{_ID}:{_ID}", copy], check=True)
    if aside.exists():
        aside.rename(environments)


def succeeds(command: str) -> bool:
    """Runs a line of shell in the root, as its user. chroot would forbid user namespaces."""
    enter = ["bwrap", "--bind", str(FOLDER), "/", "--ro-bind", "/sys", "/sys", "--proc", "/proc"]
    enter += ["--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
    enter += ["--unshare-pid", "--die-with-parent", "--chdir", _CHECKOUT]
    become = ["setpriv", f"--reuid={_ID}", f"--regid={_ID}", "--init-groups"]
    become += ["--inh-caps=-all", "--ambient-caps=-all"]
    env = {name: os.environ[name] for name in _NETWORK_VARIABLES if name in os.environ}
    env |= {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": _HOME, "USER": _USER}
    # A mirror may have a private authority, and uv and conda's Pythons bring their own list.
    env["SSL_CERT_FILE"] = f"/{_CERTIFICATES}"
    return not subprocess.run([*enter, *become, "sh", "-c", command], env=env).returncode


def run(command: str) -> None:
    say(f"$ {command}")
    start = time.monotonic()
    if not succeeds(command):
        raise ToolError(
            "That command failed in the minimal root.",
            "Mend it, and try again there with `ci/nox -s minimal-root -- COMMAND`.",
        )
    say(f"> it passed in {time.monotonic() - start:.0f} s")


def main(words: list[str]) -> None:
    if os.geteuid() or not (shutil.which("mmdebstrap") and shutil.which("bwrap")):
        raise UsageError(
            "Making a Debian root needs root, mmdebstrap and bubblewrap.",
            "Run `ci/install-labs`, and then this, as root.",
        )
    if not (words and FOLDER.exists()):
        make_root()
        copy_checkout()
        if not succeeds(_IS_BARE):
            raise ToolError(f"{FOLDER} cannot be entered, or has more than Python: see above.")
    if words:
        copy_checkout()
        run(shlex.join(words))
        return
    for command in block("README.md", "ci/nox -s wheel").lines:
        run(command)
    remove_tree(FOLDER)


if __name__ == "__main__":
    with without_traceback():
        main(sys.argv[1:])
