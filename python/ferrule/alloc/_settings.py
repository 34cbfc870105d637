from ferrule._settings import Setting, count, seconds, size


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError("use a port from 0 to 65535")
    return int(text)


PYTHON = Setting(
    "python", "", str, "The interpreter for procs on this host, where it is not sys.executable."
)
ADDRESS = Setting(
    "address",
    "",
    str,
    "The interface or address on which this host listens for the job's other hosts.",
)
PORT = Setting("port", 0, port, "The TCP port of a host that an initializer starts; 0 picks one.")
HOST_CACHE = Setting(
    "host_cache",
    "",
    str,
    "The folder on other hosts for the runtime and workspaces, in place of ~/.cache/ferrule/hosts.",
)
MAX_WORKSPACE_SIZE = Setting(
    "max_workspace_size", 256 << 20, size, "The most bytes that workspace= sends."
)
PARALLEL_STARTS = Setting("parallel_starts", 64, count, "Hosts that are started at the same time.")
START_TIMEOUT = Setting(
    "start_timeout",
    300.0,
    seconds,
    "Seconds that a host may take to start, not counting its wait in a scheduler's queue.",
)
