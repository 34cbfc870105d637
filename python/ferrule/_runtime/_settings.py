from ferrule._settings import Setting, count

MAX_CONCURRENT_CALLS = Setting(
    "max_concurrent_calls",
    10_000,
    count,
    "Calls of concurrent endpoints that one actor runs at once. Further messages wait.",
)
