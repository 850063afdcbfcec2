"""PaddleX's formats: the inference.yml in a model's folder, and the `hpi_config` of a pipeline."""

from ultra_infer.sources.paddlex.hpi_config import HpiConfig
from ultra_infer.sources.paddlex.inference_file import (
    FILE,
    InferenceConfig,
    has_paddle_weights,
    kind_of,
    read_inference_config,
)

__all__ = ["FILE", "HpiConfig", "InferenceConfig", "has_paddle_weights", "kind_of", "read_inference_config"]
