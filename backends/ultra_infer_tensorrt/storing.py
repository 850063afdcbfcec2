"""Keeping an engine between starts, with its profile: in the cache, or in the user's own file."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

import ultra_infer as ui
from ultra_infer.graph import replacing
from ultra_infer_tensorrt.engine import logger
from ultra_infer_tensorrt.profiles import Profile

_KIND, _FILE = "tensorrt", "model.engine"


class Store:
    """The engine is a plain TensorRT file. NAME.json beside it says what it was built from, and for which shapes."""

    def __init__(self, option: ui.RuntimeOption, file: str, version: str, gpu: str, workspace: int) -> None:
        self._path = Path(file).expanduser().absolute() if file else None
        self._cache, self._cached = option.cache(), option.program_cache and not file
        self._label = repr(option.graph())
        self._source = [option.graph().digest, version, gpu, workspace]
        self._key = [self._source, option.shapes]

    def read(self) -> tuple[bytes | None, Profile, Profile]:
        """The engine if it is current and whole, its profile, and the part of that which the user set."""
        folder = self._cache.find(_KIND, self._key) if self._cached else None
        path = folder / _FILE if folder else self._path
        if path is None or not path.exists():
            return None, Profile(), Profile()
        plan, profile, fixed = None, Profile(), Profile()
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(_record_of(path).read_bytes())
            profile, fixed = Profile.from_json(record["profile"]), Profile.from_json(record["fixed"])
            data = path.read_bytes()
            plan = data if (record["source"], record["sha256"]) == (self._source, _sha256(data)) else None
        if plan is None:
            logger.warning("the engine %s is stale or damaged, and will be built again", path)
        return plan, profile, fixed

    def write(self, plan: bytes, profile: Profile, fixed: Profile) -> None:
        record = {"source": self._source, "sha256": _sha256(plan)}
        text = json.dumps(record | {"profile": dataclasses.asdict(profile), "fixed": dataclasses.asdict(fixed)})
        if self._path:
            try:
                _write(self._path, plan, text)
            except OSError as error:
                logger.warning("cannot write %s (%s), so each start will build it again", self._path, error.strerror)
        elif self._cached and self._cache.writable:
            self._cache.discard(_KIND, self._key)
            self._cache.folder(_KIND, self._key, lambda new: _write(new / _FILE, plan, text), self._label)


def _record_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _write(path: Path, plan: bytes, record: str) -> None:
    for target, data in ((path, plan), (_record_of(path), record.encode())):
        with replacing(target) as scratch:
            scratch.write_bytes(data)
