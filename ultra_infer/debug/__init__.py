"""Tools that look inside a run.

`trace` captures a model's intermediate tensors. `diff` runs a model in two ways, and finds the node at which the
results first differ. `diff_traces` does that for two saved traces, which may come from different machines.
"""

from ultra_infer.debug.capture import trace
from ultra_infer.debug.records import Trace, TracedTensor
from ultra_infer.debug.results import Diff, Divergence, Layer
from ultra_infer.debug.run_diff import diff
from ultra_infer.debug.trace_diff import diff_traces

__all__ = ["Diff", "Divergence", "Layer", "Trace", "TracedTensor", "diff", "diff_traces", "trace"]
