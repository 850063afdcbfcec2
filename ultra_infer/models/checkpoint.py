"""A checkpoint's weights, read one tensor at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import ml_dtypes  # noqa: F401  (Importing it teaches NumPy, and so safetensors, bfloat16.)
import numpy as np
import safetensors

from ultra_infer.base.errors import ModelError
from ultra_infer.base.progress import Advance, progress
from ultra_infer.ir.model_file import check_start, read_start
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.sources.folder import ModelFolder


def weight_files(folder: ModelFolder, stem: str = "model") -> list[str]:
    """The checkpoint's safetensors file or its shards. Empty if it has neither."""
    if f"{stem}.safetensors" in folder:
        return [f"{stem}.safetensors"]
    if (index := f"{stem}.safetensors.index.json") not in folder:
        return []
    shards = folder.json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{index} of {folder.name} has no weight_map, got {json.dumps(shards):.60}")
    base = stem.rpartition("/")[0]
    return sorted({f"{base}/{shard}" if base else str(shard) for shard in shards.values()})


class Weights:
    """Each tensor comes with its shape checked against what the config implies."""

    def __init__(self, folder: ModelFolder, stem: str = "model") -> None:
        self._name = folder.name
        self._paths = {}
        for file in weight_files(folder, stem):
            path = folder.path(file)
            check_start(read_start(path), path)
            try:
                with safetensors.safe_open(path, "numpy") as tensors:
                    self._paths.update(dict.fromkeys(tensors.keys(), path))
            except safetensors.SafetensorError as error:
                raise ModelError(f"{path} is truncated or damaged ({error}). Download it again.") from error
        self._unread = set(self._paths)
        self._advance: Advance = lambda amount: None

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def get(self, name: str, *shape: int) -> Array:
        """As float32."""
        if name not in self._paths:
            raise ModelError(f"{self._name} lacks the weight {name!r}, which its config.json calls for")
        # Opened for each tensor, so that the pages of those already read do not stay in memory.
        with safetensors.safe_open(self._paths[name], "numpy") as tensors:
            array: Array = tensors.get_tensor(name)
        if array.shape != shape or dtype_kind(array.dtype) != "float":
            raise ModelError(
                f"the weight {name!r} of {self._name} is {array.dtype}{list(array.shape)}, "
                f"and its config.json calls for floats of shape {list(shape)}"
            )
        if name in self._unread:
            self._unread.remove(name)
            self._advance(1)
        return array.astype(np.float32, copy=False)

    @contextmanager
    def converting(self, *unused: str) -> Iterator[None]:
        """Reports progress, and at the end refuses a weight that nothing read: the graph would not be
        the checkpoint's model. `unused` has parts of the names that play no part in inference.
        """
        self._unread = {name for name in self._unread if not any(part in name for part in unused)}
        with progress(f"Converting {self._name}", len(self._unread)) as self._advance:
            yield
        if self._unread:
            raise ModelError(
                f"{self._name} has {len(self._unread)} weights that its config.json does not call for, "
                f"such as {min(self._unread)!r}"
            )
