"""The `hpi_config` key, with which a PaddleX pipeline sets up its high-performance inference (HPI).

A deployment file takes the same key, so that a user can paste it in.
"""

from typing import Annotated, Any

from pydantic import AfterValidator

from ultra_infer.base.settings import StrictModel
from ultra_infer.contract.option import parse_backend


class HpiBackendConfig(StrictModel):
    """PaddleX's settings for a backend."""

    cpu_num_threads: int | None = None
    precision: str | None = None
    use_dynamic_shapes: bool = True
    dynamic_shapes: dict[str, list[list[int]]] | None = None


class HpiConfig(StrictModel):
    """PaddleX's way to choose a backend and its settings."""

    backend: Annotated[str, AfterValidator(parse_backend)] | None = None
    backend_config: HpiBackendConfig = HpiBackendConfig()
    # These two are accepted, and have no effect.
    auto_config: bool = True
    auto_paddle2onnx: bool = True

    def as_settings(self) -> dict[str, Any]:
        """Return the values that are set, under the keys that a deployment has for them."""
        backend_config = self.backend_config
        settings: dict[str, Any] = {
            "backend": self.backend,
            "threads": backend_config.cpu_num_threads,
            "precision": backend_config.precision,
        }
        if backend_config.use_dynamic_shapes:
            settings["shapes"] = backend_config.dynamic_shapes
        return {key: value for key, value in settings.items() if value is not None}
