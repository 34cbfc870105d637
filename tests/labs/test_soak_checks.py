"""The soak and memcheck can fail: each of their checks is shown the fault that it looks for."""

import mmap
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from ci.bootstrap import ROOT
from ci.labs import LabUnavailable
from ci.memcheck.__main__ import reports
from ci.soak import resuming, usage
from ci.soak.values import Quarantine, WrongValueError, check, words


def test_a_stale_a_shifted_and_a_torn_value_are_wrong():
    right = words(7, 100)
    check("it", words(7, 100), right)
    torn = np.concatenate([right[:99], words(8, 100)[99:]])
    for wrong in (words(6, 100), words(7, 101)[1:], torn, right[:99], right.astype(np.int64)):
        with pytest.raises(WrongValueError):
            check("it", wrong, right)


def test_a_late_write_shows_in_quarantine():
    quarantine, memory = Quarantine(), words(1, 10)
    quarantine.admit("the dst", memory)
    memory[3] = 0
    with pytest.raises(WrongValueError, match="the dst has 1 wrong words of 10: word 3"):
        quarantine.release()


def test_the_usage_check_finds_each_kind_of_leak():
    before, release = usage.take(), threading.Event()
    assert usage.leaks(before, usage.take(), {}) == []
    thread = threading.Thread(target=release.wait)
    thread.start()
    with (
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child,
        mmap.mmap(-1, 2 * usage.MEMORY_SLACK) as memory,
    ):
        memory.write(bytes(len(memory)))
        found = "\n".join(usage.leaks(before, usage.take(), {os.getpid(): "this"}))
        child.communicate(b"\n")
    release.set()
    thread.join()
    for leak in ("more memory", "more threads", "more descriptors", f"{child.pid}) is an orphan"):
        assert leak in found


@pytest.mark.parametrize(("count", "size"), [(13_000, 8), (2_500, 1000), (1, 3 << 20)])
def test_a_leak_too_small_for_resident_memory_shows_in_what_is_allocated(count, size):
    def found():
        return usage.kept(usage.gains(before, {"this": usage.give_back_memory()}))

    before = {"this": usage.give_back_memory()}
    leaked = [os.urandom(size) for _ in range(count)]
    assert len(found()) == 1
    del leaked
    assert found() == []


def test_memcheck_keeps_the_reports_with_our_module_on_a_stack():
    def error(obj):
        frame = f"<frame><obj>{obj}</obj><fn>copy</fn></frame>"
        return f"<error><what>Invalid read</what><stack>{frame}</stack></error>"

    log = f"<valgrindoutput>{error('/bin/python')}{error('/x/ferrule/_native.abi3.so')}<error><wh"
    assert reports(log) == ["Invalid read\n  copy"]


@pytest.mark.parametrize("found", [[4, 4, 4], [5, 6, 6], [7, 6, 5]])
def test_a_folder_that_is_behind_or_of_two_moments_is_wrong(found):
    resuming.check_versions([6, 6, 5], saved=5)
    with pytest.raises(WrongValueError):
        resuming.check_versions(found, saved=5)


def test_the_store_outlasts_kills_a_lost_host_and_its_job():
    command = [sys.executable, "-m", "ci.soak", "--durability", "--kills", "8", "--restarts", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode == 2:
        raise LabUnavailable(done.stderr)
    assert done.returncode == 0, done.stderr
    assert "hosts cut off 1" in done.stderr
