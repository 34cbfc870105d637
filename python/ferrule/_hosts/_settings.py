from ferrule._settings import Setting, count

PYTHON = Setting(
    "python", "", str, "The interpreter for procs on this host, where it is not sys.executable."
)
LOG_DIR = Setting("log_dir", "", str, "A folder in which each host also writes its procs' output.")
LOG_TAIL = Setting("log_tail", 1000, count, "Lines of each proc's output that logs() keeps.")
