"""A real Slurm: its controller on the client's host, and nodes with four made-up GPUs each."""

import os
from collections.abc import Sequence

from ci.labs import require
from ci.labs.network import Host, Network, wait_until

_CONFIG = """
ClusterName=lab
SlurmctldHost=client({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
# The nodes are what this file says, whatever the machine has.
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""
# Slurm wants a device file for each GPU, and any will do.
_GRES = "".join(
    f"Name=gpu Type=made_up File=/dev/{name}\n" for name in ("full", "null", "random", "zero")
)


def start_slurm(network: Network, nodes: Sequence[Host]) -> dict[str, str]:
    """Returns the variable that Slurm's commands need. Without it they ask DNS for a controller."""
    munged, slurmd = require("munged", "munge"), require("slurmd", "slurmd")
    slurmctld, sinfo = require("slurmctld", "slurmctld"), require("sinfo", "slurm-client")
    client, folder = network.client, network.folder / "slurm"
    folder.mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    paths = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    client.serve(
        "munged", munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *paths
    )
    lines = "\n".join(
        f"NodeName={node.name} NodeAddr={node.ip} CPUs=4 Gres=gpu:made_up:4" for node in nodes
    )
    (folder / "gres.conf").write_text(_GRES)
    config = folder / "slurm.conf"
    config.write_text(_CONFIG.format(controller=client.ip, folder=folder, nodes=lines))
    environ = {"SLURM_CONF": str(config)}
    wait_until((folder / "munge.socket").exists, "munged")
    client.serve("slurmctld", slurmctld, "-D", env=environ)
    wait_until(lambda: client.is_listening(6817), "slurmctld")
    for node in nodes:
        node.serve("slurmd", slurmd, "-D", env=environ)

    def all_idle() -> bool:
        states = client.run(sinfo, "--noheader", "--Node", "--format=%t", env=environ)
        return states.split() == ["idle"] * len(nodes)

    wait_until(all_idle, "Slurm's nodes")
    return environ
