"""Keeps other people's text as text."""


def plain(text: str, *, lines: bool = False) -> str:
    """Spells out control characters, so that a terminal shows them instead of obeying them."""
    kept = "\n\t" if lines else ""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)
