"""The sampler chain as nodes after a decoder's logits, so that those never leave the device.

It reads only TopK's values, never its indices: engines order ties differently.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ultra_infer.generation.sampling import STEPS, Sampler, check_best
from ultra_infer.graph import GraphBuilder
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array

PREFIX = "sampler."
TOKEN = (f"{PREFIX}token", f"{PREFIX}best")
CANDIDATES = (f"{PREFIX}ids", f"{PREFIX}scores", f"{PREFIX}count", f"{PREFIX}best")
_INT64, _FLOAT = onnx.TensorProto.INT64, onnx.TensorProto.FLOAT


def sampler_model(steps: Sequence[str], vocabulary: int, opset: int, logits: str = "logits") -> onnx.ModelProto:
    """From the logits of one sequence to its candidates, and with the step 'draw' to its token."""
    g = GraphBuilder(opset=opset)
    g.input(logits, np.float32, [1, "wanted", vocabulary])
    bias, penalty = (g.input(PREFIX + name, np.float32, [1, f"{name}_width"]) for name in ("bias", "penalty"))
    top_k = g.input(f"{PREFIX}top_k", np.int64, [1])
    top_p, min_p, temperature, uniform = (
        g.input(PREFIX + name, np.float32, [1]) for name in ("top_p", "min_p", "temperature", "uniform")
    )

    def count(truths: str) -> str:
        return g.op("Cast", g.op("ReduceSum", g.op("Cast", truths, to=onnx.TensorProto.INT32), [0]), to=_INT64)

    with g.scope(PREFIX.rstrip(".")):
        scores = g.op("Add", g.op("Cast", g.op("Gather", logits, -1, axis=1), to=_FLOAT), bias)
        scores = g.op("Where", g.op("Less", scores, 0.0), g.op("Mul", scores, penalty), g.op("Div", scores, penalty))
        scores = g.op("Reshape", scores, [vocabulary])
        best, _ = g.op_n(2, "TopK", scores, top_k)
        first = g.op("Gather", best, [0])
        weights, kept = g.op("Exp", below := g.op("Sub", best, first)), g.op("Less", -np.inf, best)
        if "top_p" in steps:
            sums = g.op("CumSum", weights, 0)
            enough = g.op("Mul", top_p, g.op("Gather", sums, [-1]))
            kept = g.op("And", kept, g.op("Less", g.op("Sub", sums, weights), enough))
        if "min_p" in steps:
            kept = g.op("And", kept, g.op("LessOrEqual", min_p, weights))
        last = g.op("Max", g.op("Sub", count(kept), [1]), [0])
        ids = g.op("NonZero", g.op("LessOrEqual", g.op("Gather", best, last), scores))
        rows = g.op("Gather", scores, ids)
        if "draw" in steps:
            sums = g.op("CumSum", g.op("Exp", g.op("Div", below, temperature)), 0)
            rank = count(g.op("LessOrEqual", sums, g.op("Mul", uniform, g.op("Gather", sums, last))))
            rank = g.op("Min", rank, last)
            score = g.op("Gather", best, rank)
            equals = g.op(
                "Gather",
                ids,
                g.op("Reshape", g.op("NonZero", g.op("Equal", g.op("Reshape", rows, [-1]), score)), [-1]),
                axis=1,
            )
            token = g.op("Gather", equals, g.op("Sub", rank, count(g.op("Less", score, best))), axis=1)
            g.output(g.op("Reshape", token, [1]), TOKEN[0], np.int64, [1])
        g.output(ids, CANDIDATES[0], np.int64, [1, "candidates"])
        g.output(rows, CANDIDATES[1], np.float32, [1, "candidates"])
        g.output(g.op("Add", last, [1]), CANDIDATES[2], np.int64, [1])
        g.output(first, CANDIDATES[3], np.float32, [1])
    return g.model()


def with_sampler(decoder: Graph, steps: Sequence[str], vocabulary: int) -> Graph:
    model, chain = decoder.copy_model(), sampler_model(steps, vocabulary, decoder.opset).graph
    model.graph.MergeFrom(
        onnx.GraphProto(node=chain.node, initializer=chain.initializer, input=chain.input[1:], output=chain.output)
    )
    return decoder.with_model(model)


def fetched_for(sampler: Sampler, steps: Sequence[str]) -> tuple[str, ...]:
    return TOKEN if "draw" in steps and sampler.config.sampler is None else CANDIDATES


def token_of(results: Sequence[Array], sampler: Sampler, settings: Mapping[str, Array], steps: Sequence[str]) -> int:
    """The host does the steps that the graph has not."""
    check_best(results[-1][0])
    if len(results) == len(TOKEN):
        return int(results[0][0])
    (ids,), (scores,), (count,), _ = results
    return sampler.finish(ids, scores, int(count), dict(settings), [step for step in STEPS if step not in steps])
