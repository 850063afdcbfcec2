"""A repository on the Hugging Face hub, seen as a folder whose files are downloaded when they are first used.

The hub is asked once which commit a revision is and which files it has. That listing is kept in our cache, and the
files in the hub client's own cache, so a later start needs no network.
"""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NotRequired, TypedDict

import onnx

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.base.files import replacing
from ultra_infer.base.progress import progress
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.model_file import weights_beside
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.hub_errors import hub_errors_explained

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_DEFAULT_REVISION = "main"
_TIMEOUT_SECONDS = 10


class _Listing(TypedDict):
    """The commit that a revision refers to, and the names of its files. The cache stores this as JSON."""

    commit: str
    files: list[str]
    is_partial: NotRequired[bool]


def is_hub_id(text: str) -> bool:
    """Tell whether a text has the form OWNER/NAME. The hub is not asked whether it exists."""
    return _HUB_ID.fullmatch(text) is not None


class HubFolder(ModelFolder):
    """One commit of a repository on the hub.

    With `refresh`, the hub is asked again which commit the revision is. If it cannot be reached, the last answer holds.
    """

    def __init__(self, repository: str, revision: str | None, cache: Cache, refresh: bool = False) -> None:
        listing = _find_listing(repository, revision or _DEFAULT_REVISION, cache, refresh)
        super().__init__(_snapshots(repository) / listing["commit"])
        self.name = repository
        self.files = listing["files"]
        self.is_fully_listed = not listing.get("is_partial")
        """False if the hub could not be asked, and `files` has only those that were downloaded earlier."""
        self._repository = repository
        self._commit = listing["commit"]
        self._cache = cache
        self._ref = _ref_file(repository, revision or _DEFAULT_REVISION)

    def path(self, name: str) -> Path:
        """Return where a file is on the disk, after downloading it if it is not there yet."""
        path = super().path(name)
        if not path.is_file():
            path = self._download(name)
        self._record_commit()
        return path

    def _record_commit(self) -> None:
        """Note in the hub client's cache which commit the revision is, if nothing has. Offline, others need that.

        The client leaves it out, because it is asked for a commit's files and not for a revision's.
        """
        if self._ref.name != self._commit and not self._ref.exists():
            with contextlib.suppress(OSError), replacing(self._ref) as scratch:
                scratch.write_text(self._commit)

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        self._cache.refuse_if_prepared(f"{name} of {self.name}")
        _switch_off_telemetry()
        with hub_errors_explained(self.name), _download_bar_class(name) as bar_class:
            return Path(hf_hub_download(self._repository, name, revision=self._commit, tqdm_class=bar_class))

    def digest(self, name: str) -> str:
        """Return a string that changes whenever a file's content does, for use in cache keys."""
        path = self.path(name)
        if not path.is_symlink():
            return super().digest(name)
        # The link's target is named after a hash of its content, so the file need not be read.
        return f"{path.resolve().name} {path.stat().st_size}"

    def graph_path(self, name: str) -> Path:
        """Return a path from which an engine can load a model file. The weights files that it needs lie beside it.

        The hub's cache is made of symbolic links, and engines refuse a weights file that is behind one. So a model
        that has such files is copied into our cache, together with them.
        """
        weights_files = self._weights_files_of(name)
        if not weights_files:
            return self.path(name)
        return self._copy_without_links([name, *weights_files]) / name

    def on_disk(self) -> Path:
        """Download every file, and return a copy of the folder that has no links."""
        return self._copy_without_links([name for name in self.files if not name.startswith(".")])

    def _weights_files_of(self, name: str) -> list[str]:
        """Return the names of the separate files in which a model file keeps its weights."""
        if name.endswith(".onnx"):
            locations = _external_data_locations(self.path(name))
            return sorted((Path(name).parent / location).as_posix() for location in locations)
        weights_file = weights_beside(PurePosixPath(name)).as_posix()
        return [weights_file] if weights_file in self else []

    def _copy_without_links(self, names: list[str]) -> Path:
        """Return a folder in our cache that has real copies of these files. It is made on first use."""

        def copy_into(target: Path) -> None:
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.path(name), target / name)

        key = [(name, self.digest(name)) for name in names]
        return self._cache.folder("models", key, copy_into, self.name)


def _external_data_locations(model_path: Path) -> set[str]:
    """Return the files that an ONNX model's tensors refer to, relative to the model."""
    # `Graph.load` would look for those files, and they have not been downloaded yet.
    graph = Graph(onnx.load(model_path, load_external_data=False))
    return {entry.value for tensor in graph.tensors() for entry in tensor.external_data if entry.key == "location"}


def _find_listing(repository: str, revision: str, cache: Cache, refresh: bool) -> _Listing:
    """Return a revision's listing: from our cache, or else from the hub, or else from what is already downloaded."""
    key = [repository, revision]
    listing: _Listing | None = cache.read("hub", key)
    if listing is None:
        cache.refuse_if_prepared(f"the model {repository}")
    elif not refresh:
        return listing

    try:
        listing = _ask_hub(repository, revision)
        cache.write("hub", key, listing, repository)
    except ModelError as error:
        listing = listing or _list_downloaded_files(repository, revision)
        if listing is None:
            raise
        from huggingface_hub import constants

        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        logger.log(
            level, "using the files of %s that are already downloaded, which may not be all: %s", repository, error
        )
    return listing


def _switch_off_telemetry() -> None:
    """Keep the hub client from reporting on this machine, unless the user's environment has decided that."""
    from huggingface_hub import constants

    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        constants.HF_HUB_DISABLE_TELEMETRY = True


def _snapshots(repository: str) -> Path:
    """Return the folder in the hub client's cache that has a subfolder for each commit of a repository."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}" / "snapshots"


def _ref_file(repository: str, revision: str) -> Path:
    """Return the file in the hub client's cache that holds the commit of a branch or a tag."""
    if ".." in revision.split("/") or revision.startswith("/"):
        raise ModelError(f"{revision!r} is not the name of a revision")
    return _snapshots(repository).parent / "refs" / revision


def _ask_hub(repository: str, revision: str) -> _Listing:
    """Fetch a revision's listing. A name with `..` in its path could lead out of the folder, and is left out."""
    from huggingface_hub import HfApi

    _switch_off_telemetry()
    with hub_errors_explained(repository):
        info = HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    names = [file.rfilename for file in info.siblings or ()]
    safe_names = [name for name in names if ".." not in name.split("/")]
    return {"commit": str(info.sha), "files": sorted(safe_names)}


def _list_downloaded_files(repository: str, revision: str) -> _Listing | None:
    """Return a listing of what another program, such as transformers, has put in the hub client's cache."""
    ref = _ref_file(repository, revision)
    commit = ref.read_text().strip() if ref.is_file() else revision
    files = ModelFolder(_snapshots(repository) / commit).files
    return {"commit": commit, "files": files, "is_partial": True} if files else None


@contextlib.contextmanager
def _download_bar_class(name: str) -> Iterator[Any]:
    """Yield a progress bar class for the hub client. Its bars draw nothing, and report to our `progress` instead."""
    from huggingface_hub.utils.tqdm import tqdm

    with contextlib.ExitStack() as stack:

        class DownloadBar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs["disable"] = True
                super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
                self._advance = stack.enter_context(progress(f"Downloading {name}", kwargs.get("total")))

            def update(self, n: float | None = 1) -> None:
                self._advance(n or 0)

        yield DownloadBar
