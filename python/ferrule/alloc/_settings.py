from ferrule._settings import Setting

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
