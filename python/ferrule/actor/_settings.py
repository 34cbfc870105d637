from ferrule._settings import Setting, count, seconds, size

MAX_MESSAGE_SIZE = Setting(
    "max_message_size", 8 << 30, size, "The largest argument list, result or port message."
)
SEND_WINDOW = Setting(
    "send_window",
    8 << 20,
    size,
    "Outside an endpoint: bytes queued for one actor, beyond which the sender waits.",
)
SEND_QUEUE_LIMIT = Setting(
    "send_queue_limit",
    1 << 30,
    size,
    "Inside an endpoint: bytes queued for one actor, beyond which a send fails.",
)
MAX_CONCURRENT_CALLS = Setting(
    "max_concurrent_calls",
    10_000,
    count,
    "Calls of concurrent endpoints that one actor runs at once. Further messages wait.",
)
STOP_TIMEOUT = Setting(
    "stop_timeout",
    5.0,
    seconds,
    "Seconds that stopping gives a proc to finish its messages before it is killed.",
)
HOST_TIMEOUT = Setting(
    "host_timeout", 10.0, seconds, "Seconds of silence after which another host counts as lost."
)
LOG_TAIL = Setting("log_tail", 1000, count, "Lines of each proc's output that logs() keeps.")
