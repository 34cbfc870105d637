"""Prints Monarch's median seconds for a call to a proc on this host."""

import statistics
import time

from monarch.actor import Actor, endpoint, this_host


class Echo(Actor):  # type: ignore[misc]
    @endpoint  # type: ignore[untyped-decorator]
    def echo(self, value: int) -> int:
        return value


def main() -> None:
    procs = this_host().spawn_procs(per_host={"procs": 1})
    echo, times = procs.spawn("echo", Echo).echo, []
    for _ in range(2500):
        start = time.perf_counter()
        echo.call_one(1).get()
        times.append(time.perf_counter() - start)
    procs.stop().get()
    print(statistics.median(times[500:]))


if __name__ == "__main__":
    main()
