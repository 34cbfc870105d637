"""Hosts that this user can log in to."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence

from ferrule._errors import FerruleValueError
from ferrule._messaging import HOST_TIMEOUT
from ferrule.alloc._remote import Launcher, Reservation, python_program, string_list

# ssh itself puts the host and the user into a shell when its configuration has a ProxyCommand.
_DESTINATION = re.compile(r"(ssh://)?(\w[\w.@+-]*@)?[\w:\[][\w.:%\[\]-]*", re.ASCII)


class SSH(Launcher):
    """Hosts that `ssh` logs in to. Logging in must need no prompt.

    Args:
        hosts: Each a name, `user@name` or `ssh://user@name:port`.
        python: Their interpreter.
        ssh_args: Options for `ssh`. They come before Ferrule's own, and so override them.

    Raises:
        TypeError: `hosts` or `ssh_args` is no list of strings.
        ValueError: There is no host, or one is not of those forms.
    """

    def __init__(
        self,
        hosts: Iterable[str],
        python: str | os.PathLike[str] = "python3",
        ssh_args: Iterable[str] = (),
    ) -> None:
        self.hosts, self.python = string_list("hosts", hosts), python_program(python)
        self.ssh_args, self.size = string_list("ssh_args", ssh_args), len(self.hosts)
        if not self.hosts:
            raise FerruleValueError("SSH needs at least one host.")
        for host in self.hosts:
            if not _DESTINATION.fullmatch(host):
                raise FerruleValueError(
                    f"{host!r} cannot name a host. Use name, user@name or ssh://user@name:port, "
                    "and pass options in ssh_args."
                )

    def _command(self, host: str, python_args: Sequence[str]) -> list[str]:
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": math.ceil(max(10, HOST_TIMEOUT.get())),
            # The session is the agent's lifeline, and firewalls drop connections that are idle.
            "ServerAliveInterval": 60,
            "ServerAliveCountMax": 3 + int(HOST_TIMEOUT.get() // 60),
            # As a master it would take other sessions with it when it ends. It still uses one.
            "ControlMaster": "no",
            "RemoteCommand": "none",
        }
        ours = [f"-o{name}={value}" for name, value in options.items()]
        # sshd always hands its command to a shell, so every word is quoted, but for a leading ~/.
        home = "~/" if self.python.startswith("~/") else ""
        remote = home + shlex.join([self.python.removeprefix(home), *python_args])
        return ["ssh", *self.ssh_args, *ours, "-T", "--", host, f"exec {remote}"]

    def reserve(self) -> Reservation:
        return _Logins(self)


class _Logins(Reservation):
    def __init__(self, ssh: SSH) -> None:
        super().__init__()
        self._ssh = ssh

    def acquire(self) -> Sequence[str]:
        return self._ssh.hosts

    def command(self, index: int, python_args: Sequence[str]) -> Sequence[str]:
        return self._ssh._command(self._ssh.hosts[index], python_args)
