"""Looking inside a run: every tensor of one, and the node at which two part ways."""

from ultra_infer.debug.comparing import diff
from ultra_infer.debug.findings import Diff, Divergence, Layer, diff_traces
from ultra_infer.debug.records import Trace, TracedTensor
from ultra_infer.debug.tracing import trace

__all__ = ["Diff", "Divergence", "Layer", "Trace", "TracedTensor", "diff", "diff_traces", "trace"]
