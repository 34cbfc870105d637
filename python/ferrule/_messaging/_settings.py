from ferrule._settings import Setting, flag, seconds, size


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError("use a port from 0 to 65535")
    return int(text)


SEND_WINDOW = Setting(
    "send_window",
    8 << 20,
    size,
    "Outside an endpoint: bytes queued for one actor, beyond which the sender waits.",
)
SEND_QUEUE_LIMIT = Setting(
    "send_queue_limit",
    1 << 30,
    size,
    "Inside an endpoint: bytes queued for one actor, beyond which a send fails.",
)
SHARED_MEMORY_CALLS = Setting(
    "shared_memory_calls",
    True,
    flag,
    "Whether frequent calls on one host use shared memory and spin briefly. A process reads it "
    "once, as it joins its job.",
)
STOP_TIMEOUT = Setting(
    "stop_timeout",
    5.0,
    seconds,
    "Seconds that stopping gives a proc to finish its messages before it is killed.",
)
HOST_TIMEOUT = Setting(
    "host_timeout", 10.0, seconds, "Seconds of silence after which another host counts as lost."
)
ADDRESS = Setting(
    "address",
    "",
    str,
    "The interface or address on which this host listens for the job's other hosts.",
)
PORT = Setting("port", 0, port, "The TCP port of a host that a launcher starts; 0 picks one.")
