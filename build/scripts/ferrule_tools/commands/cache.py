"""`ferrule-tools cache`."""

import argparse
import json
import math
import time
from collections.abc import Sequence
from typing import Any

from ferrule_tools import cache_upkeep as upkeep
from ferrule_tools.cache import cache_root
from ferrule_tools.cache_upkeep import Entry, show_size
from ferrule_tools.errors import UsageError
from ferrule_tools.text import plain

_DAY = 24 * 3600
_LARGEST = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the actions `list`, `prune` and `limit`."""
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        added.add_argument(
            "--json",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print the result as JSON",
        )
        return added

    action("list", "show what the cache holds").add_argument(
        "--all", action="store_true", help=f"every entry, and not the {_LARGEST} largest"
    )
    add = action("prune", "remove old entries that no running build uses").add_argument
    add("--max-size", metavar="SIZE", help="such as 2G; default: the cache's limit")
    add("--older-than", type=float, default=30, metavar="DAYS", help="default: %(default)s")
    add("--all", action="store_true", help="every entry that is not in use")
    add("--dry-run", action="store_true", help="only show what would go")
    action("limit", "show or set the size that the cache is kept within").add_argument(
        "size", nargs="?", metavar="SIZE", help="such as 20G, or none"
    )


def run(args: argparse.Namespace) -> int:
    """Does the action and prints its result. Raises `UsageError` for a bad size or age."""
    result, lines = {"list": _list, "prune": _prune, "limit": _limit}[args.action](args)
    document = {"ok": True, "path": str(cache_root()), **result}
    print(json.dumps(document, indent=2) if args.json else plain("\n".join(lines), lines=True))
    return 0


def _list(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    found, busy, limit = upkeep.entries(), upkeep.used_now(), upkeep.limit()
    kinds: dict[str, list[Entry]] = {}
    for entry in found:
        kinds.setdefault(entry.name.partition("/")[0], []).append(entry)
    sizes = {kind: upkeep.total_size(each) for kind, each in kinds.items()}
    size = upkeep.total_size(found)
    lines = [f"{cache_root()}: {show_size(size)}; limit: {show_size(limit)}"]
    lines += [
        f"{show_size(sizes[kind]):>10}  {kind} ({len(kinds[kind])})"
        for kind in sorted(sizes, key=sizes.__getitem__, reverse=True)
    ]
    found.sort(key=lambda entry: -entry.size)
    if found:
        lines += ["", f"{'All' if args.all else 'The largest'} entries, with their last use:"]
    for entry in found if args.all else found[:_LARGEST]:
        lines.append(_row(entry) + "  (in use)" * (entry.path in busy))
    listed = [{**_json(entry), "in_use": entry.path in busy} for entry in found]
    return {"size": size, "limit": _finite(limit), "entries": listed}, lines


def _prune(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    if not args.older_than >= 0:
        raise UsageError(f"--older-than is {args.older_than}.", "Give a number of days, from 0.")
    given = args.max_size
    most = upkeep.limit() if given is None else upkeep.parse_size(given, "--max-size")
    unused_for = -math.inf if args.all else args.older_than * _DAY
    done = upkeep.prune(most, unused_for, dry_run=args.dry_run)
    verb = "Would remove" if args.dry_run else "Removed"
    lines = [
        *map(_row, done.removed),
        f"{verb} {_count(done.removed)}, {show_size(done.freed)}. Left: {show_size(done.size)}.",
    ]
    if done.spared:
        lines.append(f"Kept {_count(done.spared)} that a running process may be using.")
    elif not done.removed and done.size:
        lines.append("To free more, give --max-size, --older-than or --all.")
    result = {"size": done.size, "freed": done.freed, "dry_run": args.dry_run}
    return {
        **result,
        "removed": [*map(_json, done.removed)],
        "kept": [*map(_json, done.spared)],
    }, lines


def _limit(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    if args.size is not None:
        upkeep.set_limit(args.size)
    limit = upkeep.limit()
    lines = [show_size(limit)]
    if args.size is not None and limit != upkeep.parse_size(args.size, "The limit"):
        lines.append(f"Saved {args.size}, which {upkeep.LIMIT_VARIABLE} outranks while it is set.")
    return {"limit": _finite(limit)}, lines


def _count(some: Sequence[Entry]) -> str:
    return "1 entry" if len(some) == 1 else f"{len(some)} entries"


def _finite(size: float) -> float | None:
    return None if size == math.inf else size


def _json(entry: Entry) -> dict[str, Any]:
    return {"name": entry.name, "size": entry.size, "last_used": int(entry.used)}


def _row(entry: Entry) -> str:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
    return f"{show_size(entry.size):>10}  {used}  {entry.name}"
