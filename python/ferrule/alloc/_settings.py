from ferrule._settings import Setting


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
