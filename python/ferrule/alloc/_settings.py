from ferrule._settings import Setting, count, seconds, size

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
