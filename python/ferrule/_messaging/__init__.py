"""Messages between the processes of a job.

| Module | Holds |
|---|---|
| `_address` | where a proc is, and the routes to other hosts |
| `_job` | this process's identity, key and native node; exit and fork |
| `_callbacks` | the thread that runs the callbacks of replies |
| `_context` | which actor and message the running code belongs to |
| `_link`, `_replies`, `_awaiting` | a connection to one inbox, and the futures of its calls |
| `_places` | finding the process that has taken a proc's place |
| `_exits`, `_watchdog` | why a connection ended; giving up on a silent agent |
| `_parent`, `_members` | how another process finds this job, and its agents |
| `_peers`, `_network` | other hosts and their heartbeats; this host's own addresses |
| `_backpressure` | what a sender does when a queue is full |
"""

from ferrule._messaging._address import (
    Address,
    Gate,
    Route,
    new_id,
    place_id_of,
    route_to,
    routes_to,
    set_route,
)
from ferrule._messaging._backpressure import apply_backpressure, may_block, queue_full, queue_limit
from ferrule._messaging._context import (
    current_actor,
    current_proc,
    current_rank,
    current_sender,
    handling,
)
from ferrule._messaging._exits import STOPPED, ExitInfo, label, why_no_path
from ferrule._messaging._job import (
    Job,
    JobLocal,
    job,
    job_if_started,
    join_job,
    on_job_start,
    short_job_id,
    start_job,
)
from ferrule._messaging._link import (
    PING,
    Link,
    agent_of,
    control_of,
    deliver_queued,
    keeper_of,
    latest_process,
    latest_processes,
    link_to,
    make_head,
    open_links,
)
from ferrule._messaging._members import (
    MEMBERS_FILE,
    SEEDS,
    Member,
    known_members,
    members_from,
    set_members,
)
from ferrule._messaging._network import (
    address_of_interface,
    advertise,
    advertised_ip,
    chosen_address,
    format_address,
    free_port,
    interface_of,
    is_loopback,
    listen,
    listen_for_job,
    open_toward,
    own_addresses,
    parse_address,
    resolve,
    set_advertised_ip,
)
from ferrule._messaging._parent import (
    INVITATION_FILE,
    parents_invitation,
    read_memory_files,
    withdraw_invitation,
)
from ferrule._messaging._peers import (
    UNLIMITED,
    PeerHost,
    host_table,
    is_remote,
    peer_host,
    working_addresses,
)
from ferrule._messaging._places import KEEPER_INBOX, kept_places, newest
from ferrule._messaging._replies import MeshReply, Reply, gather, too_large
from ferrule._messaging._settings import HOST_TIMEOUT, PORT, STOP_TIMEOUT

__all__ = [
    "HOST_TIMEOUT",
    "INVITATION_FILE",
    "KEEPER_INBOX",
    "MEMBERS_FILE",
    "PING",
    "PORT",
    "SEEDS",
    "STOPPED",
    "STOP_TIMEOUT",
    "UNLIMITED",
    "Address",
    "ExitInfo",
    "Gate",
    "Job",
    "JobLocal",
    "Link",
    "Member",
    "MeshReply",
    "PeerHost",
    "Reply",
    "Route",
    "address_of_interface",
    "advertise",
    "advertised_ip",
    "agent_of",
    "apply_backpressure",
    "chosen_address",
    "control_of",
    "current_actor",
    "current_proc",
    "current_rank",
    "current_sender",
    "deliver_queued",
    "format_address",
    "free_port",
    "gather",
    "handling",
    "host_table",
    "interface_of",
    "is_loopback",
    "is_remote",
    "job",
    "job_if_started",
    "join_job",
    "keeper_of",
    "kept_places",
    "known_members",
    "label",
    "latest_process",
    "latest_processes",
    "link_to",
    "listen",
    "listen_for_job",
    "make_head",
    "may_block",
    "members_from",
    "new_id",
    "newest",
    "on_job_start",
    "open_links",
    "open_toward",
    "own_addresses",
    "parents_invitation",
    "parse_address",
    "peer_host",
    "place_id_of",
    "queue_full",
    "queue_limit",
    "read_memory_files",
    "resolve",
    "route_to",
    "routes_to",
    "set_advertised_ip",
    "set_members",
    "set_route",
    "short_job_id",
    "start_job",
    "too_large",
    "why_no_path",
    "withdraw_invitation",
    "working_addresses",
]
