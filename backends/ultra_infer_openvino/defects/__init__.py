"""These rules list the nodes on which OpenVINO is known to give a wrong answer without an error, or to crash.

A node that matches a rule is repaired if the rule's `repair` can do it, else warned about if the rule says `warn`,
and else refused. In a rule's reason, "it" is the engine. Each module here holds one family of defects: its tests of a
node, its repairs, and at the end its `RULES`.
"""

from ultra_infer_openvino.defects import (
    attention,
    branches,
    casts,
    convolutions,
    division,
    elementwise,
    empty_tensors,
    fusions,
    indexing,
    integer_arithmetic,
    layout,
    normalisation,
    ordering,
    pools,
    quantisation,
    recurrent,
    reductions,
    resizing,
    shared_weights,
    signals,
)

REVIEWED_OPSET = 29
"""The newest operator set that these rules cover.

The engine reads any operator as the newest version that it knows, so a graph in a later set is lowered to this one.
"""

DEFECTS = (
    *branches.RULES,
    *empty_tensors.RULES,
    *quantisation.RULES,
    *integer_arithmetic.RULES,
    *casts.RULES,
    *division.RULES,
    *elementwise.RULES,
    *reductions.RULES,
    *normalisation.RULES,
    *attention.RULES,
    *recurrent.RULES,
    *convolutions.RULES,
    *pools.RULES,
    *resizing.RULES,
    *layout.RULES,
    *indexing.RULES,
    *ordering.RULES,
    *signals.RULES,
    *shared_weights.RULES,
    *fusions.RULES,
)
