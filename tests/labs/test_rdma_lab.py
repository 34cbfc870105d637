"""The built wheel on real verbs. Two guests boot once, and each runs pytest for itself."""

import compileall
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ci.labs import LabUnavailable, require
from ci.labs.rdma import Guest, cabled_guests
from ci.manual import block
from ci.nvidia import simulated_driver

LIMIT = 1200
pytestmark = [pytest.mark.lab, pytest.mark.timeout(2 * LIMIT)]

ROOT = Path(__file__).parents[2]
HERE = Path(__file__).parent
CHECKS = ["rdma_checks.py", "rdma_port_checks.py"]
SUITE = Path("tests/runtime/buffer")
PORT = 7000
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "pytest_timeout"]


def suite_files():
    return [path.relative_to(ROOT) for path in sorted((ROOT / SUITE).glob("test_backend_*.py"))]


def variables(folder):
    return {
        "PYTHONPATH": f"{folder}/site:{folder / SUITE}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "FERRULE_TEST_SCALE": "small",
        "FERRULE_TEST_BACKENDS": "rdma",
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The wheel and the tests, compiled here, where that is twenty times faster."""
    named = os.environ.get("FERRULE_WHEEL")
    wheels = [named] if named else list(ROOT.glob("dist/ferrule-*-abi3-*_x86_64.whl"))
    assert len(wheels) == 1, "run `ci/nox -s labs`, or set FERRULE_WHEEL"
    folder = tmp_path_factory.mktemp("rdma")
    folder.chmod(0o755)
    with zipfile.ZipFile(wheels[0]) as wheel:
        wheel.extractall(folder / "site")
    # The test of `ferrule info` would otherwise spend minutes importing torch.
    (folder / "site/torch.py").write_text("raise ModuleNotFoundError('not in the lab')\n")
    shutil.copytree(ROOT / SUITE, folder / SUITE)
    for file in ("pyproject.toml", "tests/runtime/conftest.py"):
        shutil.copy(ROOT / file, folder / file)
    for file in (*CHECKS, "yama_program.py"):
        shutil.copy(HERE / file, folder)
    shutil.copy(HERE / "rdma_steps.py", folder / "site")
    require("c++", "g++")
    shutil.copy(simulated_driver(), folder)
    compileall.compile_dir(folder, quiet=1)
    # Collecting also leaves the bytecode of pytest and hypothesis, and the rewritten assertions.
    env = {**os.environ, **variables(folder), "PYTHONDONTWRITEBYTECODE": ""}
    collect = [*PYTEST, "--collect-only", "-qq", *CHECKS, *suite_files()]
    subprocess.run(collect, cwd=folder, env=env, check=True)
    return folder


def start(guest, *command, **more):
    settings = {"FERRULE_RDMA_DEVICES": "rxe0", "FERRULE_BUFFER_ADDRESS": guest.address}
    # Soft-RoCE drops packets under load, and each loss waits for a seventh of this.
    settings["FERRULE_RDMA_TIMEOUT"] = "2"
    return guest.start(command, {**variables(Guest.SHARED), **settings, **more})


@pytest.fixture(scope="module")
def guests(folder):
    with cabled_guests(folder) as (first, second):
        peers = start(second, sys.executable, SUITE / "buffer_peers.py", second.address, PORT)
        listening = f"until ss -Hltn sport = {PORT} | grep -q .; do sleep 0.5; done"
        status = second.start(["timeout", "300", "sh", "-c", listening]).wait(360)
        assert status == 0, peers.output()
        yield first, second


def test_a_job_that_is_sent_while_others_end_is_not_lost(guests):
    for _ in range(10):
        jobs = [guests[0].start(["true"]) for _ in range(3)]
        assert [job.wait(120) for job in jobs] == [0, 0, 0]


FLOOD = """
import socket, sys
with socket.socket(type=socket.SOCK_DGRAM) as sender:
    sender.settimeout(60)
    for _ in range(400_000):
        sender.sendto(b"x", (sys.argv[1], 9))
"""


def test_a_cable_does_not_stall_under_a_flood(guests):
    """Each packet is a chance for the emulator to lose a notification."""
    job = guests[0].start([sys.executable, "-c", FLOOD, guests[1].address])
    assert job.wait(LIMIT) == 0, job.output() + guests[0].console()


class Run:
    """pytest in a guest, with its peers in the guest `far` if one is given."""

    def __init__(self, guest, name, files, far=None, **more):
        self.report = guest.folder / f"{name}.xml"
        peer = {"FERRULE_TEST_PEER": f"{far.address}:{PORT}"} if far else {}
        options = [f"--junitxml={self.report.name}", f"--basetemp=/run/tmp/{name}", "--tb=short"]
        self.job = start(guest, *PYTEST, *options, f"--timeout={LIMIT}", *files, **peer, **more)

    def faults(self):
        """What went wrong in each test that ran, by name. A skip counts."""
        status = self.job.wait(LIMIT)
        assert status in (0, 1) and self.report.exists(), self.job.output()
        return {
            case.get("name"): "".join(
                f"{part.tag}: {part.text}\n"
                for part in case
                if part.tag in ("failure", "error", "skipped")
            )
            for case in ElementTree.parse(self.report).iter("testcase")
        }


def packets_sent(guest, device):
    job = guest.start(["cat", f"/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts"])
    assert job.wait(LIMIT) == 0
    return int(job.output())


@pytest.fixture(scope="module")
def checked(guests):
    """Runs a file on first need. They read the devices' counters, so nothing runs meanwhile."""
    return functools.cache(lambda file: Run(guests[0], file, [file], far=guests[1]).faults())


@pytest.mark.parametrize(
    ("file", "check"),
    [
        (file, check)
        for file in CHECKS
        for check in re.findall(r"^def (test_\w+)", (HERE / file).read_text(), re.MULTILINE)
    ],
)
def test_on_soft_roce(checked, file, check):
    cases = {name: fault for name, fault in checked(file).items() if name.split("[")[0] == check}
    assert cases
    if report := "".join(f"{name}\n{fault}" for name, fault in cases.items() if fault):
        pytest.fail(report, pytrace=False)


def test_under_yama_a_job_uses_the_local_backend_and_a_stranger_cannot_read_it(guests):
    scope = "/proc/sys/kernel/yama/ptrace_scope"
    script = f'echo 1 >{scope}; setpriv --bounding-set=-sys_ptrace "$@"; echo 0 >{scope}'
    command = "sh", "-c", script, "sh", sys.executable, "yama_program.py"
    job = start(guests[0], *command, FERRULE_HOST_TIMEOUT="600", FERRULE_STOP_TIMEOUT="600")
    assert job.wait(LIMIT) == 0
    assert job.output().startswith("{"), job.output()
    assert json.loads(job.output()) == {
        "proc reads proc": "local",
        "proc reads client": "local",
        "client reads proc": "local",
        "stranger reads proc": "EPERM",
        "stranger reads client": "EPERM",
    }


def test_check_prints_what_the_manual_shows(checked, folder):
    checked("rdma_port_checks.py")
    printed = (folder / "check.txt").read_text()
    assert block("check.md", "reads and writes").shows(printed), printed


def test_info_prints_what_the_manual_shows(guests):
    job = start(guests[0], sys.executable, "-m", "ferrule", "info")
    assert job.wait(LIMIT) == 0
    assert block("rdma.md", "is passed over").shows(job.output()), job.output()


@pytest.fixture(scope="module")
def suites(guests):
    """Both run at once. Each gives its faults, and the packets of a device that only it uses."""
    first, second = guests
    devices = {"guests": (second, "rxe0"), "processes": (first, "rxe1")}
    before = {name: packets_sent(*device) for name, device in devices.items()}
    runs = {
        "guests": Run(first, "guests", suite_files(), far=second),
        "processes": Run(first, "processes", suite_files(), FERRULE_RDMA_DEVICES="rxe1"),
    }
    return {
        name: (run.faults(), packets_sent(*devices[name]) - before[name])
        for name, run in runs.items()
    }


@pytest.mark.parametrize("between", ["processes", "guests"])
def test_the_backend_suite_passes_between_two(suites, between):
    faults, packets = suites[between]
    if report := "".join(f"{name}\n{fault}" for name, fault in faults.items() if fault):
        pytest.fail(report, pytrace=False)
    assert sum("[rdma" in name for name in faults) > 50
    assert packets > 5000


@pytest.mark.parametrize(
    ("name", "words"), [("absent.deb", "is not a file"), ("cut.deb", "cannot make its image")]
)
def test_a_kernel_that_cannot_be_used_is_the_reason_given(
    guests, tmp_path, monkeypatch, name, words
):
    (tmp_path / "cut.deb").write_text("!<arch>\n")
    monkeypatch.setenv("FERRULE_LAB_KERNEL", str(tmp_path / name))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(LabUnavailable, match=words), cabled_guests(tmp_path):
        pass


def test_neither_kernel_met_a_fault(guests, checked, suites):
    for guest in guests:
        assert not re.search("BUG|Oops|Out of memory", guest.console()), guest.console()
