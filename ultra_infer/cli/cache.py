"""`ultra-infer cache`."""

import time
from dataclasses import asdict
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError, choose
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table


def cache(
    action: Annotated[str, typer.Argument(help="show or clear.", metavar="[show|clear]")] = "show",
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Show or clear the cache. ULTRA_INFER_CACHE moves it; downloads stay in the hub's own cache."""
    from ultra_infer.base.cache import Cache

    store = Cache()
    if choose("action", action, ("show", "clear")) == "clear" or clear:
        store.clear()
        if left := store.entries():
            raise ConfigError(f"{len(left)} entries of {store.root} are in use or read-only, and were not removed")
    entries = store.entries()
    size = sum(entry.size for entry in entries)
    if as_json:
        listed = [asdict(entry) for entry in entries]
        say_json({"path": store.root, "size_bytes": size, "limit_bytes": store.limit, "entries": listed})
        return
    say(f"{store.root}: {len(entries)} entries, {size / 1e6:,.1f} MB of at most {store.limit / 1e6:,.0f} MB")
    if entries:
        used = [time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)) for entry in entries]
        rows = ([e.kind, f"{e.size / 1e6:,.1f}", when, e.label] for e, when in zip(entries, used, strict=True))
        say_table(["kind", "MB", "last used", "for"], rows)
