"""These rules cover the Attention operator."""

import ultra_infer as ui
from ultra_infer.graph import Node, computing_in, expand

# The positions of its inputs.
_ATTENTION_MASK = 3
_ATTENTION_PAST_KEY = 4
_ATTENTION_KEY_LENGTHS = 6


def _may_hide_every_key_in_bfloat16(node: Node) -> bool:
    has_boolean_mask = node.dtype(_ATTENTION_MASK) == "bool"
    return node.dtype() == "bfloat16" and (has_boolean_mask or bool(node.input(_ATTENTION_KEY_LENGTHS)))


def _has_attention_window(node: Node) -> bool:
    return any(node.attribute(name, -1) >= 0 for name in ("left_window_size", "right_window_size"))


RULES = (
    ui.Defect(
        "Attention",
        "it ignores the window",
        when=_has_attention_window,
        repair=expand,
    ),
    ui.Defect(
        "Attention",
        "it misplaces the causal mask after past keys",
        when=lambda node: node.attribute("is_causal") and node.input(_ATTENTION_PAST_KEY),
        repair=expand,
    ),
    ui.Defect(
        "Attention",
        "without AVX-512, its bfloat16 kernel does not give zeros for a query that sees no key",
        when=_may_hide_every_key_in_bfloat16,
        repair=computing_in(bfloat16="float32"),
    ),
)
