from ferrule._settings import Setting, size

MAX_MESSAGE_SIZE = Setting(
    "max_message_size", 8 << 30, size, "The largest argument list, result or port message."
)
