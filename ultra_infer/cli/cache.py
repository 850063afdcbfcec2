"""The command `ultra-infer cache`, which lists or removes what has been converted, compiled and chosen before."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ultra_infer.base.errors import ConfigError, choose
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table

if TYPE_CHECKING:
    from ultra_infer.base.cache import Cache, CacheEntry


def cache(
    action: Annotated[str, typer.Argument(help="show or clear.", metavar="[show|clear]")] = "show",
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Show or clear the cache. ULTRA_INFER_CACHE moves it; downloads stay in the hub's own cache."""
    from ultra_infer.base.cache import Cache

    store = Cache()
    action = choose("action", action, ("show", "clear"))
    if action == "clear" or clear:
        _clear_fully(store)

    entries = store.entries()
    size_bytes = sum(entry.size for entry in entries)
    if as_json:
        listing = [asdict(entry) for entry in entries]
        say_json({"path": store.root, "size_bytes": size_bytes, "limit_bytes": store.limit, "entries": listing})
        return

    say(f"{store.root}: {len(entries)} entries, {size_bytes / 1e6:,.1f} MB of at most {store.limit / 1e6:,.0f} MB")
    if entries:
        say_table(["kind", "MB", "last used", "for"], [_table_row(entry) for entry in entries])


def _clear_fully(store: "Cache") -> None:
    """Clear the cache, and fail if any entry could not be removed."""
    store.clear()
    remaining = store.entries()
    if remaining:
        raise ConfigError(f"{len(remaining)} entries of {store.root} are in use or read-only, and were not removed")


def _table_row(entry: "CacheEntry") -> list[str]:
    last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return [entry.kind, f"{entry.size / 1e6:,.1f}", last_used, entry.label]
