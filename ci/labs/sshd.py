"""A real sshd on each host, with keys of the lab's own."""

from functools import partial

from ci.labs import require
from ci.labs.network import Network, wait_until

#: sshd wants an empty /run/sshd, which the host makes in a /run of its own.
_START = 'mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd && exec "$@"'


def start_sshd(network: Network) -> None:
    """Afterwards `ssh NAME` works on the client, with no option."""
    sshd, keygen = require("sshd", "openssh-server"), require("ssh-keygen", "openssh-client")
    folder, home = network.folder / "ssh", network.client.home / ".ssh"
    folder.mkdir()
    home.mkdir()
    for key in (folder / "host", home / "id_ed25519"):
        network.client.run(keygen, "-q", "-t", "ed25519", "-N", "", "-f", key)
    (home / "known_hosts").write_text(f"* {(folder / 'host.pub').read_text()}")
    settings = {
        "HostKey": folder / "host",
        "AuthorizedKeysFile": home / "id_ed25519.pub",
        "PasswordAuthentication": "no",
        "PermitUserEnvironment": "yes",
        "PidFile": "none",
        "UsePAM": "no",
        # /tmp, above the lab's folder, is open to all.
        "StrictModes": "no",
    }
    (folder / "config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
    for host in network.hosts:
        host.serve("sshd", "sh", "-c", _START, "sh", sshd, "-D", "-e", "-f", folder / "config")
    for host in network.hosts:
        wait_until(partial(host.is_listening, 22), f"sshd on {host.name}")
