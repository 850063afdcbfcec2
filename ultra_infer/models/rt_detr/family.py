"""RT-DETR as a whole, from pixels to a box and a score for each class of each query."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ultra_infer import nn
from ultra_infer.models.rt_detr import backbone, decoder, encoder
from ultra_infer.models.rt_detr.config import BackboneConfig, Config


def project(scope: nn.NameScope, feature_map: str, in_channels: int, out_channels: int) -> str:
    """Return a map with another number of channels."""
    return nn.ConvBatchNorm(scope / 0, scope / 1, in_channels, out_channels, kernel=1)(feature_map)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write an object detector. The picture's sides must be multiples of the smallest map's stride."""
    config = checkpoint.parse(Config)
    backbone_config = checkpoint.parse(BackboneConfig, config.backbone_config or {})
    classes = len(checkpoint.labels)
    with checkpoint.graph() as root:
        model = root / "model"
        pixels = root.graph.input(
            "pixel_values", np.float32, ["batch", backbone_config.num_channels, "height", "width"]
        )
        maps = [
            project(model / "encoder_input_proj" / level, feature_map, channels, config.encoder_hidden_dim)
            for level, (feature_map, channels) in enumerate(
                backbone.feature_maps(model / "backbone.model", backbone_config, pixels)
            )
        ]
        maps = [
            project(model / "decoder_input_proj" / level, feature_map, config.encoder_hidden_dim, config.d_model)
            for level, feature_map in enumerate(encoder.encode(model / "encoder", config, maps))
        ]

        # The heads are tied, and versions of transformers differ in which of their two names they save.
        heads = root if root.has("class_embed.0.weight") else model / "decoder"
        queries, boxes = decoder.select_queries(model, config, maps, classes)
        states, boxes = decoder.decode(model / "decoder", heads, config, queries, boxes, maps)
        logits = nn.Linear(heads / "class_embed" / (config.decoder_layers - 1), config.d_model, classes)(states)
        root.graph.output(logits, "logits", np.float32, ["batch", config.num_queries, classes])
        root.graph.output(boxes, "pred_boxes", np.float32, ["batch", config.num_queries, 4])
    # Only training reads the classes of the earlier layers, and those of the queries that it adds noise to.
    checkpoint.ignore("num_batches_tracked", "class_embed")


def fits(config: Mapping[str, Any]) -> bool:
    """Return whether both the model and its backbone are of a kind that is written here."""
    return Config.accepts(config) and BackboneConfig.accepts(config.get("backbone_config") or {})


FAMILY = nn.Family(
    "rt_detr", {"RTDetrForObjectDetection": nn.Architecture("detect", build, fits=fits)}, image_processor="RTDetr"
)
