"""A repository on the Hugging Face hub, seen as a folder whose files arrive when they are first used.

A revision is resolved to a commit once. After that, a start needs no network.
"""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import onnx

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.base.progress import progress
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.model_file import weights_beside
from ultra_infer.sources.folder import ModelFolder

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
logger = logging.getLogger(__name__)

_REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_TIMEOUT_SECONDS = 10


def is_hub_id(text: str) -> bool:
    return _REPOSITORY.fullmatch(text) is not None


class HubFolder(ModelFolder):
    """With `refresh`, asks the hub what the revision is now, if the hub can be reached."""

    def __init__(self, repository: str, revision: str | None, cache: Cache, refresh: bool = False) -> None:
        self._repository, self._cache = repository, cache
        key = [repository, revision or "main"]
        listing = cache.read("hub", key)
        if listing is None:
            cache.refuse_if_prepared(f"the model {repository}")
        if listing is None or refresh:
            try:
                listing = _ask_hub(*key)
                cache.write("hub", key, listing, repository)
            except ModelError as error:
                listing = listing or _downloaded_by_others(*key)
                if listing is None:
                    raise
                logger.info("using the files that are already downloaded: %s", error)
        self._commit = listing["commit"]
        super().__init__(_snapshots(repository) / self._commit)
        self.name, self.files = repository, listing["files"]

    def path(self, name: str) -> Path:
        path = super().path(name)
        if path.is_file():
            return path
        from huggingface_hub import hf_hub_download

        self._cache.refuse_if_prepared(f"{name} of {self.name}")
        with _asking(self.name), _download_bar(name) as bar:
            return Path(hf_hub_download(self._repository, name, revision=self._commit, tqdm_class=bar))

    def digest(self, name: str) -> str:
        """The hub's cache names each file by its content already."""
        path = self.path(name)
        return f"{path.resolve().name} {path.stat().st_size}" if path.is_symlink() else super().digest(name)

    def graph_path(self, name: str) -> Path:
        """The hub's cache is made of links, and engines refuse weights behind one. So those are copied."""
        beside = weights_beside(PurePosixPath(name)).as_posix()
        weights = [beside] if beside in self else []
        if name.endswith(".onnx"):
            # Not Graph.load, which would look for weights that have not been downloaded yet.
            tensors = Graph(onnx.load(self.path(name), load_external_data=False)).tensors()
            places = {entry.value for t in tensors for entry in t.external_data if entry.key == "location"}
            weights = sorted((Path(name).parent / place).as_posix() for place in places)
        if not weights:
            return self.path(name)
        return self._copy_of([name, *weights]) / name

    def on_disk(self) -> Path:
        """Download every file, and return a copy that has no links."""
        return self._copy_of([name for name in self.files if not name.startswith(".")])

    def _copy_of(self, names: list[str]) -> Path:
        def copy(new: Path) -> None:
            for file in names:
                (new / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.path(file), new / file)

        key = [(file, self.digest(file)) for file in names]
        return self._cache.folder("models", key, copy, self.name)


def _snapshots(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}" / "snapshots"


def _ask_hub(repository: str, revision: str) -> dict[str, Any]:
    from huggingface_hub import HfApi

    with _asking(repository):
        info = HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    names = (file.rfilename for file in info.siblings or ())
    return {"commit": info.sha, "files": sorted(name for name in names if ".." not in name.split("/"))}


def _downloaded_by_others(repository: str, revision: str) -> dict[str, Any] | None:
    """What the hub's cache holds of a repository that this cache has no listing for."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        root = Path(str(snapshot_download(repository, revision=revision, local_files_only=True)))
        return {"commit": root.name, "files": ModelFolder(root).files}
    return None


@contextlib.contextmanager
def _asking(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repository} has no such revision on the hub") from error
    except errors.HfHubHTTPError as error:
        raise ModelError(
            f"{repository!r} is not a file or folder here, and the hub answers {error.response.status_code} "
            "for it. Check the spelling; for a private or gated model, run `hf auth login`."
        ) from error
    except Exception as error:  # Network errors have no common base across the hub client's versions.
        raise ModelError(
            f"{repository} is not in the cache, and cannot be downloaded ({error}). "
            "Run `ultra-infer prepare` while online."
        ) from error


@contextlib.contextmanager
def _download_bar(name: str) -> Iterator[Any]:
    """A class for the hub client, which reports to our listener and draws nothing itself."""
    from huggingface_hub.utils.tqdm import tqdm

    with contextlib.ExitStack() as stack:

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]
                self._advance = stack.enter_context(progress(f"Downloading {name}", kwargs.get("total")))

            def update(self, n: float | None = 1) -> None:
                self._advance(n or 0)

        yield Bar
