"""`python -m ci.settings_page`: writes the table of settings from the installed code."""

from ci.bootstrap import ROOT
from ferrule._settings import all_settings

PAGE = ROOT / "docs/settings.md"
_HEAD = """# Settings and limits

Each setting is a keyword of `ferrule.configure`, and the variable `FERRULE_<NAME>` in capitals.
Procs that start later inherit it. Sizes take KiB, MiB, GiB or TiB, and switches take 1 or 0.
The toolchain's variables are in [Build a portable wheel](wheel.md#sources-tools-and-the-cache).

<!-- `ci/nox -s docs` writes this page from the code. -->

```python
import ferrule

ferrule.configure(host_timeout=30, max_message_size="16GiB")
```

| Setting | Default | Meaning |
|---|---|---|
"""


def _default(value: object) -> str:
    if value in (None, "", ()):
        return ""
    if isinstance(value, bool):
        return str(int(value))
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if isinstance(value, int) and value and value % (1 << shift) == 0:
            return f"{value >> shift}{unit}"
    return f"{value:g}" if isinstance(value, float) else str(value)


def settings_page() -> str:
    rows = (
        f"| `{name}` | {_default(setting.default)} | {setting.doc} |\n"
        for name, setting in sorted(all_settings().items())
    )
    return _HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(settings_page())
