"""`confine.py FOLDER... -- COMMAND...`: runs a command that may write only below those folders.

It uses Landlock, which needs no privileges, and also binds root.
"""

import ctypes
import os
import struct
import sys

# The same numbers on x86_64 and aarch64.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_VERSION, _PATH_BENEATH, _NO_NEW_PRIVS = 1, 1, 38
# Writing a file; removing or making any kind of file; and from version 2, moving between folders.
_CHANGES = 1 << 1 | sum(1 << bit for bit in range(4, 14))
_TRUNCATE = 1 << 14  # from version 3


def confine(folders: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def call(number: int, *arguments: bytes | int | None) -> int:
        wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
        if (result := libc.syscall(ctypes.c_long(number), *wide)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(result)

    if (version := call(_CREATE_RULESET, None, 0, _VERSION)) < 2:
        raise OSError("its first version forbids every move between folders")
    changes = _CHANGES | (_TRUNCATE if version > 2 else 0)
    rules = call(_CREATE_RULESET, struct.pack("=Q", changes), 8, 0)
    for folder in filter(os.path.isdir, folders):
        rule = struct.pack("=Qi", changes, os.open(folder, os.O_PATH))
        call(_ADD_RULE, rules, _PATH_BENEATH, rule, 0)
    libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    call(_RESTRICT_SELF, rules, 0)


def main() -> None:
    split = sys.argv.index("--")
    try:
        confine(sys.argv[1:split])
    except OSError as error:
        print(f"ferrule-tools: this command can write anywhere: no Landlock ({error})", flush=True)
    os.execv(sys.argv[split + 1], sys.argv[split + 1 :])


if __name__ == "__main__":
    main()
