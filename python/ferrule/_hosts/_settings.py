from ferrule._settings import Setting, count

PYTHON = Setting(
    "python", "", str, "The interpreter for procs on this host, where it is not sys.executable."
)
LOG_TAIL = Setting("log_tail", 1000, count, "Lines of each proc's output that logs() keeps.")
