"""The cache on the disk, for compiled programs, converted models and small values such as verdicts.

An entry is the folder `ROOT/KIND/NAME/`, whose name is a hash of its key. Entries appear atomically, and the least
recently used are evicted when the cache is over its limit. `cache_folder` has the layout of a single entry.
"""

import atexit
import contextlib
import functools
import json
import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from ultra_infer.base import cache_folder, cache_pins
from ultra_infer.base.cache_folder import MANIFEST
from ultra_infer.base.errors import ConfigError, ModelError

logger = logging.getLogger(__name__)

DEFAULT_LIMIT_GB = 20.0

_BYTES_PER_GB = 1e9
_VALUE_FILE = "value.json"
_SMALL_ENTRY_BYTES = 4096
_QUICK_TO_HASH_BYTES = 2**20

_NS_PER_SECOND = 10**9
_FINE_CLOCK_TICK_NS = 20 * 10**6
_COARSE_CLOCK_TICK_NS = 2 * _NS_PER_SECOND

_temporary_roots: list[Path] = []
"""The folders that this process has made to stand in for a read-only cache."""


@dataclass(frozen=True)
class CacheEntry:
    """A description of one entry, for listing and eviction."""

    kind: str
    path: Path
    label: str
    """A name for people to recognise the entry by, such as that of the model."""
    size: int
    """The bytes of all its files."""
    last_used: float
    """When it was last built or looked up, in seconds since the epoch."""


class Cache:
    """A handle on the cache, which all processes of a user share.

    The environment variable `ULTRA_INFER_CACHE` sets its folder, and `ULTRA_INFER_CACHE_LIMIT` its size in gigabytes.
    An entry is identified by a kind, which is a folder's name, and a key. A key is any value that JSON can hold, and
    other objects in it count by their `repr`. With `rebuild=False`, a missing entry is an error and is not built.
    """

    def __init__(self, *, rebuild: bool = True) -> None:
        root = os.environ.get("ULTRA_INFER_CACHE") or platformdirs.user_cache_dir("ultra-infer")
        self.root = Path(root).expanduser().absolute()
        self.limit = _limit_in_bytes()
        self.rebuild = rebuild

    def find(self, kind: str, key: object) -> Path | None:
        """Return the entry's folder and mark it as used, or return None if it is missing or damaged."""
        return self._find(kind, key, pins=True)

    def _find(self, kind: str, key: object, pins: bool) -> Path | None:
        for root in (self.root, *_temporary_roots):
            folder = _entry_folder(root, kind, key)
            if pins:
                cache_pins.pin(folder)
            if cache_folder.is_intact(folder):
                # The manifest's date is the time of last use. A read-only cache does without it.
                with contextlib.suppress(OSError):
                    os.utime(folder / MANIFEST)
                return folder
        return None

    def folder(self, kind: str, key: object, build: Callable[[Path], object], label: str = "") -> Path:
        """Return the entry's folder. If it is missing or damaged, `build` is first called to fill an empty folder.

        Only one process builds an entry, and the others wait for it.
        """
        cached = self.find(kind, key)
        if cached:
            return cached
        self.refuse_if_prepared(f"what these settings need for {label or 'this model'}")

        root = self.root if self.writable else _temporary_root_for(self.root)
        folder = _entry_folder(root, kind, key)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with cache_folder.lock(folder):
            # Another process may have built it while this one waited for the lock.
            if not cache_folder.is_intact(folder):
                cache_folder.build_atomically(folder, build, label)
            cache_pins.pin(folder)
        self._evict_down_to_limit(keep=folder)
        return folder

    def read(self, kind: str, key: object) -> Any:
        """Return the value that `write` has stored, or None if there is none."""
        folder = self._find(kind, key, pins=False)
        if folder is None:
            return None
        try:
            return json.loads((folder / _VALUE_FILE).read_bytes())
        except OSError:  # Another process may be evicting it.
            return None

    def write(self, kind: str, key: object, value: object, label: str = "") -> None:
        """Store a small value as JSON, replacing any earlier one. Do nothing if the cache cannot be written."""

        def write_value(new_folder: Path) -> None:
            (new_folder / _VALUE_FILE).write_text(json.dumps(value))

        folder = _entry_folder(self.root, kind, key)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with cache_folder.lock(folder):
                cache_folder.build_atomically(folder, write_value, label)
        except OSError as error:
            logger.debug("could not write %s: %s", folder, error)

    def discard(self, kind: str, key: object) -> None:
        """Remove an entry. This is for one that is intact, but that its reader cannot use."""
        cache_folder.try_remove(_entry_folder(self.root, kind, key))

    def digest(self, path: Path) -> str:
        """Return the SHA-256 of any file. A large file is read again only after it has changed."""
        stat = path.stat()
        is_in_an_entry = path.parent.parent.parent == self.root
        if is_in_an_entry:
            recorded = cache_folder.recorded_sha256(path, stat)
            if recorded is not None:
                return recorded
        if stat.st_size < _QUICK_TO_HASH_BYTES:
            return cache_folder.file_sha256(path)
        return self._digest_of_large_file(path, stat)

    def refuse_if_prepared(self, what: str) -> None:
        """Raise if rebuilding is off, as it is where `ultra-infer prepare` should have filled the cache.

        Call this before slow work whose result was not in the cache. `what` names that result in the message.
        """
        if not self.rebuild:
            raise ModelError(
                f"{what} is not in the cache at {self.root}, and rebuilding is switched off. "
                "Run `ultra-infer prepare` with the same settings on this kind of machine."
            )

    @property
    def writable(self) -> bool:
        """Whether a file can be created in the cache's folder. Asking creates the folder."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.root):
                return True
        except OSError:
            return False

    def entries(self) -> list[CacheEntry]:
        """Return all entries, the most recently used first."""
        entries = []
        for manifest_path in self.root.glob(f"*/*/{MANIFEST}"):
            folder = manifest_path.parent
            if cache_folder.is_entry_name(folder.name):
                with contextlib.suppress(OSError):  # Another process may be evicting it.
                    entries.append(_describe_entry(folder))
        return sorted(entries, key=lambda entry: entry.last_used, reverse=True)

    def clear(self) -> None:
        """Remove every entry that no open model uses, and nothing else that the cache's folder may hold."""
        for entry in self.entries():
            _remove_unless_in_use(entry.path)
        self._remove_abandoned_builds()

    def _digest_of_large_file(self, path: Path, stat: os.stat_result) -> str:
        """Return the digest that is remembered for this version of the file, or compute and remember it."""
        # The change time cannot be set back, so it reveals a file that was replaced under its old size and date.
        identity = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        key = str(path.resolve())
        remembered = self.read("digests", key)
        if remembered and remembered["identity"] == identity:
            return str(remembered["sha256"])

        # A second write within one tick of the file system's clock would leave the identity as it is.
        identity_is_reliable = not _changed_within_last_tick(stat)
        digest = cache_folder.file_sha256(path)
        if identity_is_reliable:
            self.write("digests", key, {"identity": identity, "sha256": digest}, label=path.name)
        return digest

    def _evict_down_to_limit(self, keep: Path) -> None:
        """Remove entries until the cache is within its limit. The entry `keep` and those in use stay."""
        self._remove_abandoned_builds()
        entries = self.entries()
        excess_bytes = sum(entry.size for entry in entries) - self.limit
        for entry in sorted(entries, key=_eviction_order):
            if excess_bytes <= 0:
                break
            if entry.path != keep and _remove_unless_in_use(entry.path):
                excess_bytes -= entry.size

    def _remove_abandoned_builds(self) -> None:
        """Remove the partial folders of builds that were killed. A running build holds its lock, and is safe."""
        for partial in self.root.glob(f"*/*{cache_folder.PARTIAL_SUFFIX}"):
            if cache_folder.is_entry_name(partial.stem):
                cache_folder.try_remove(partial)


def _remove_unless_in_use(folder: Path) -> bool:
    with cache_pins.excluding_pins(folder) as is_free:
        return is_free and cache_folder.try_remove(folder)


def _entry_folder(root: Path, kind: str, key: object) -> Path:
    return root / kind / cache_folder.name_for_key(key)


def _describe_entry(folder: Path) -> CacheEntry:
    manifest = cache_folder.read_manifest(folder)
    return CacheEntry(
        kind=folder.parent.name,
        path=folder,
        label=manifest.get("label", ""),
        size=sum(record["size"] for record in manifest.get("files", {}).values()),
        last_used=(folder / MANIFEST).stat().st_mtime,
    )


def _eviction_order(entry: CacheEntry) -> tuple[bool, float]:
    """Return a sort key that puts the least recently used entries first, and all small entries last.

    Small values, such as verdicts, cost time to make again, and removing them frees no room.
    """
    is_small = entry.size < _SMALL_ENTRY_BYTES
    return is_small, entry.last_used


def _changed_within_last_tick(stat: os.stat_result) -> bool:
    """Return whether the file changed so recently that the file system's clock may not have moved since."""
    clock_counts_whole_seconds = stat.st_ctime_ns % _NS_PER_SECOND == 0
    tick_ns = _COARSE_CLOCK_TICK_NS if clock_counts_whole_seconds else _FINE_CLOCK_TICK_NS
    return time.time_ns() - stat.st_ctime_ns <= tick_ns


def _limit_in_bytes() -> int:
    text = os.environ.get("ULTRA_INFER_CACHE_LIMIT") or str(DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        gigabytes = float(text)
        if 0 <= gigabytes < math.inf:
            return int(gigabytes * _BYTES_PER_GB)
    raise ConfigError(f"ULTRA_INFER_CACHE_LIMIT must be a number of gigabytes, such as 20; got {text!r}")


@functools.cache
def _temporary_root_for(read_only_root: Path) -> Path:
    """Return a folder that stands in for a read-only cache until this process ends."""
    try:
        temporary_root = Path(tempfile.mkdtemp(prefix="ultra-infer-"))
    except OSError as error:
        raise ConfigError(
            f"neither the cache at {read_only_root} nor a temporary folder can be written. "
            "Run `ultra-infer prepare` beforehand, or point ULTRA_INFER_CACHE at a writable folder."
        ) from error
    logger.warning("the cache at %s cannot be written, so this work will be repeated at each start", read_only_root)
    _remove_at_exit(temporary_root)
    _temporary_roots.append(temporary_root)
    return temporary_root


def _remove_at_exit(folder: Path) -> None:
    creator_pid = os.getpid()

    def remove() -> None:
        # A forked child inherits this handler, and must not remove the folder under its parent.
        if os.getpid() == creator_pid:
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
