"""What an agent and a template say to each other.

A template is started as a proc is, except that its descriptor 3 is a socket to the agent. The agent
sends the four descriptors of each proc that it wants. The template sends a marshalled pair: one of
the kinds below, and its details.
"""

#: It has imported. The details are the late variables that the import read or wrote.
READY = "ready"
#: A fork of it would differ from a fresh proc. The details say why.
UNFIT = "unfit"
#: The details are the new procs' pids, in order. They are the agent's children by now.
FORKED = "forked"
#: A file that it imported has changed since, so it has forked nothing.
STALE = "stale"

MAX_MESSAGE = 1 << 16
DESCRIPTORS_EACH = 4
#: The most procs in one request. Linux passes 253 descriptors in a message.
MAX_BATCH = 32
#: Bytes that a template sets aside in its command line and in its environment, for its procs to
#: write their own into.
TITLE_ROOM, VARIABLES_ROOM = 300, 2048
