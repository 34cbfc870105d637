"""The RDMA lab: Debian's kernel in QEMU, whose soft-RoCE driver gives real verbs with no NIC."""

from ci.labs.rdma.guest import Guest, Job, cabled_guests

__all__ = ["Guest", "Job", "cabled_guests"]
