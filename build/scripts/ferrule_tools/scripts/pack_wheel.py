"""`pack_wheel.py TREE WHEEL`: zips a folder in a fixed order, with a new RECORD.

It runs on the pinned Python, because zlib and zlib-ng compress the same data to different bytes.
"""

import base64
import csv
import hashlib
import io
import os
import sys
import time
import zipfile
from pathlib import Path


def pack(tree: Path, wheel: Path) -> None:
    def add(path: Path, data: bytes, mode: int) -> None:
        member = zipfile.ZipInfo(str(path.relative_to(tree)), when)
        member.external_attr = (0o100000 | mode) << 16
        archive.writestr(member, data, zipfile.ZIP_DEFLATED)

    when = time.gmtime(int(os.environ["SOURCE_DATE_EPOCH"]))[:6]
    (info,) = tree.glob("*.dist-info")
    (info / "RECORD").unlink(missing_ok=True)
    files = [path for path in tree.rglob("*") if path.is_file()]
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(wheel, "w") as archive:
        for path in sorted(files, key=lambda path: (path.is_relative_to(info), path)):
            data = path.read_bytes()
            add(path, data, 0o755 if path.stat().st_mode & 0o100 else 0o644)
            sha = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            rows.writerow([path.relative_to(tree), f"sha256={sha}", len(data)])
        rows.writerow([(info / "RECORD").relative_to(tree), "", ""])
        add(info / "RECORD", record.getvalue().encode(), 0o644)


if __name__ == "__main__":
    pack(Path(sys.argv[1]), Path(sys.argv[2]))
