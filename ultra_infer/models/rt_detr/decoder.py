"""RT-DETR's decoder: the best cells become queries, and each layer refines their boxes by looking around them."""

from ultra_infer import nn
from ultra_infer.models import detr
from ultra_infer.models.rt_detr.config import Config
from ultra_infer.models.rt_detr.encoder import cell_coordinates

_SMALLEST_ANCHOR = 0.05
"""The side of an anchor on the largest map, as a share of the picture. It doubles from level to level."""
_ANCHOR_MARGIN = 0.01
_SATURATING_LOGIT = 1e4
"""An anchor within the margin gets this, whose sigmoid is 1. It still fits in 16 bits."""
_LOGIT_EPSILON = 1e-5


def logit(scope: nn.NameScope, shares: str) -> str:
    """Return the inverse of the sigmoid, kept finite at 0 and 1."""
    complements = scope.op("Max", scope.op("Sub", 1.0, shares), _LOGIT_EPSILON)
    return scope.op("Sub", scope.op("Log", scope.op("Max", shares, _LOGIT_EPSILON)), scope.op("Log", complements))


def anchors_of(scope: nn.NameScope, maps: list[str]) -> tuple[str, str]:
    """Return the logits of a box around each cell of all maps, [cells, 4], and whether each is usable, [cells, 1]."""
    op = scope.op
    by_level = []
    for level, feature_map in enumerate(maps):
        coordinates, size = cell_coordinates(scope, feature_map)
        centres = op("Div", op("Add", coordinates, 0.5), size)
        by_level.append(op("Pad", centres, [0, 0, 0, 2], _SMALLEST_ANCHOR * 2**level))
    anchors = op("Concat", *by_level, axis=0)
    is_usable = op(
        "And",
        op("Greater", op("ReduceMin", anchors, axes=[1]), _ANCHOR_MARGIN),
        op("Less", op("ReduceMax", anchors, axes=[1]), 1 - _ANCHOR_MARGIN),
    )
    return op("Where", is_usable, logit(scope, anchors), _SATURATING_LOGIT), is_usable


def select_queries(scope: nn.NameScope, config: Config, maps: list[str], classes: int) -> tuple[str, str]:
    """Return the states and the boxes of the cells that most look like an object."""
    op = scope.op
    size = config.d_model
    anchors, is_usable = anchors_of(scope, maps)
    cells = op("Where", is_usable, op("Concat", *(nn.cells_of(scope, one, size) for one in maps), axis=1), 0.0)
    cells = nn.Linear(scope / "enc_output.0", size, size)(cells)
    cells = nn.LayerNorm(scope / "enc_output.1", size, config.layer_norm_eps)(cells)

    scores = op("ReduceMax", nn.Linear(scope / "enc_score_head", size, classes)(cells), axes=[2], keepdims=0)
    with scope.naming():
        _, best = scope.graph.op_n(2, "TopK", scores, [config.num_queries], axis=1)
    queries = op("GatherElements", cells, op("Expand", op("Unsqueeze", best, [2]), [1, 1, size]), axis=1)
    box_logits = op("Add", detr.box_logits(scope / "enc_bbox_head", queries, size), op("Gather", anchors, best))
    return queries, op("Sigmoid", box_logits)


class DeformableAttention:
    """Each head of a query samples a few points around the query's box on each map (Zhu et al., 2020)."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        size = config.d_model
        self.scope = scope
        self.config = config
        points = config.decoder_attention_heads * config.num_feature_levels * config.decoder_n_points
        self.sampling_offsets = nn.Linear(scope / "sampling_offsets", size, 2 * points)
        self.attention_weights = nn.Linear(scope / "attention_weights", size, points)
        self.output_proj = nn.Linear(scope / "output_proj", size, size)

    def __call__(self, queries: str, boxes: str, maps: list[str]) -> str:
        op = self.scope.op
        config = self.config
        points = config.decoder_n_points
        all_points = len(maps) * points
        with_heads = [0, 0, config.decoder_attention_heads, all_points]

        # A box of [batch, queries, 4] is given axes for the heads and the points.
        boxes = op("Unsqueeze", boxes, [2, 3])
        centres = op("Slice", boxes, [0], [2], [4])
        reach = op("Mul", op("Slice", boxes, [2], [4], [4]), 0.5 / points)
        locations = op(
            "Add", centres, op("Mul", op("Reshape", self.sampling_offsets(queries), [*with_heads, 2]), reach)
        )
        grids = op("Transpose", op("Sub", op("Mul", locations, 2.0), 1.0), perm=[0, 2, 1, 3, 4])
        grids = op("Reshape", grids, [-1, config.num_queries, all_points, 2])

        samples = []
        for level, values in enumerate(self._values_by_head(maps)):
            samples.append(op("GridSample", values, op("Slice", grids, [level * points], [(level + 1) * points], [2])))

        weights = op("Softmax", op("Reshape", self.attention_weights(queries), with_heads), axis=-1)
        weights = op("Reshape", op("Transpose", weights, perm=[0, 2, 1, 3]), [-1, 1, config.num_queries, all_points])
        mixed = op("ReduceSum", op("Mul", op("Concat", *samples, axis=3), weights), [3], keepdims=0)
        mixed = op("Reshape", mixed, [-1, config.d_model, config.num_queries])
        return self.output_proj(op("Transpose", mixed, perm=[0, 2, 1]))

    def _values_by_head(self, maps: list[str]) -> list[str]:
        """Return each map's values as [batch * heads, head size, height, width]."""
        scope = self.scope / "value_proj"
        size = self.config.d_model
        head_size = size // self.config.decoder_attention_heads
        filters = scope.weight("weight", scope.read("weight", size, size)[:, :, None, None])
        bias = scope.weight("bias", scope.read("bias", size))
        projected = [scope.op("Conv", feature_map, filters, bias, kernel_shape=[1, 1]) for feature_map in maps]
        return [scope.op("Reshape", values, [-1, head_size, 0, 0]) for values in projected]


class Block:
    """Self-attention among the queries, their attention to the maps, and an MLP, each followed by a sum and a norm."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        size = config.d_model
        self.scope = scope
        self.self_attn = detr.Attention(scope / "self_attn", size, config.decoder_attention_heads)
        self.self_attn_layer_norm = nn.LayerNorm(scope / "self_attn_layer_norm", size, config.layer_norm_eps)
        self.encoder_attn = DeformableAttention(scope / "encoder_attn", config)
        self.encoder_attn_layer_norm = nn.LayerNorm(scope / "encoder_attn_layer_norm", size, config.layer_norm_eps)
        self.mlp = nn.MLP(scope, size, config.decoder_ffn_dim, config.decoder_activation_function)
        self.final_layer_norm = nn.LayerNorm(scope / "final_layer_norm", size, config.layer_norm_eps)

    def __call__(self, x: str, positions: str, boxes: str, maps: list[str]) -> str:
        op = self.scope.op
        positioned = op("Add", x, positions)
        x = self.self_attn_layer_norm(op("Add", self.self_attn(positioned, positioned, x), x))
        x = self.encoder_attn_layer_norm(op("Add", self.encoder_attn(op("Add", x, positions), boxes, maps), x))
        return self.final_layer_norm(op("Add", self.mlp(x), x))


def decode(
    scope: nn.NameScope, heads: nn.NameScope, config: Config, x: str, boxes: str, maps: list[str]
) -> tuple[str, str]:
    """Return the queries' last states and their boxes. `heads` is the scope that has `bbox_embed`."""
    size = config.d_model
    for index in range(config.decoder_layers):
        # All layers share the weights that turn a box into a position.
        hidden = scope.op("Relu", nn.Linear(scope / "query_pos_head.layers.0", 4, 2 * size)(boxes))
        positions = nn.Linear(scope / "query_pos_head.layers.1", 2 * size, size)(hidden)
        x = Block(scope / "layers" / index, config)(x, positions, boxes, maps)
        correction = detr.box_logits(heads / "bbox_embed" / index, x, size)
        boxes = scope.op("Sigmoid", scope.op("Add", correction, logit(scope, boxes)))
    return x, boxes
