from ferrule._settings import Setting, count, flag

PYTHON = Setting(
    "python", "", str, "The interpreter for procs on this host, where it is not sys.executable."
)
LOG_DIR = Setting("log_dir", "", str, "A folder in which each host also writes its procs' output.")
LOG_TAIL = Setting("log_tail", 1000, count, "Lines of each proc's output that logs() keeps.")
ADMIT_PROCS = Setting(
    "admit_procs",
    True,
    flag,
    "Under `kernel.yama.ptrace_scope=1`, let an allocation's procs trace each other and their "
    "client, which the `local` backend needs.",
)
