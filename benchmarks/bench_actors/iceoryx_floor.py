"""`floor.py`'s round trip through iceoryx2's shared memory, with both ends polling without rest.

It is a publisher and a subscriber each way, as in iceoryx2's own benchmark of latency. The message
is one C integer, so nothing is pickled.
"""

import ctypes
import os
import signal
import sys
from time import perf_counter
from typing import Any

import iceoryx2

END, PR_SET_PDEATHSIG = -1, 1


def service(node: Any, name: str) -> Any:
    builder = node.service_builder(iceoryx2.ServiceName.new(f"bench/{caller}/{name}"))
    return builder.publish_subscribe(ctypes.c_int64).open_or_create()


def ports(sends: str, receives: str) -> tuple[Any, Any]:
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
    subscriber = service(node, receives).subscriber_builder().create()
    return service(node, sends).publisher_builder().create(), subscriber


def receive(subscriber: Any) -> int:
    while (sample := subscriber.receive()) is None:
        pass
    return ctypes.c_int64.from_address(sample.payload_ptr).value


def send(publisher: Any, number: int) -> None:
    publisher.send_copy(ctypes.c_int64(number))


def serve(ready: int) -> None:
    # It would poll for ever if the caller died.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    publisher, subscriber = ports("replies", "calls")
    os.write(ready, b".")
    while (number := receive(subscriber)) != END:
        send(publisher, number)


def call(ready: int, pid: int) -> None:
    if not os.read(ready, 1):
        sys.exit("iceoryx2's server did not start.")
    publisher, subscriber = ports("calls", "replies")
    print("=", pid, flush=True)
    for line in sys.stdin:
        times = []
        for number in range(int(line.split()[1])):
            start = perf_counter()
            send(publisher, number)
            reply = receive(subscriber)
            times.append(perf_counter() - start)
            assert reply == number
        print("=", *times, flush=True)
    send(publisher, END)
    os.waitpid(pid, 0)


iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
caller, (reader, writer) = os.getpid(), os.pipe()
if server := os.fork():
    os.close(writer)
    call(reader, server)
else:
    serve(writer)
