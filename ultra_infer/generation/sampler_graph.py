"""Sampling as ONNX nodes after a decoder's logits, so that the logits never leave the device.

The nodes do the same arithmetic as `Sampler` does on the host, and their inputs are what `Sampler.settings` returns.
They read only TopK's values and never its indices, because engines order ties differently. A token is found again by
its score, and among equal scores the lower id comes first.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ultra_infer.generation.decoder_signature import LOGITS
from ultra_infer.generation.sampling import STAGES, Sampler, check_best_score
from ultra_infer.graph import GraphBuilder
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array

_SCOPE = "sampler"
PREFIX = f"{_SCOPE}."
"""The names of the sampler's inputs and outputs all start with this."""

_TOKEN = f"{PREFIX}token"
_CANDIDATE_IDS = f"{PREFIX}ids"
_CANDIDATE_SCORES = f"{PREFIX}scores"
_CANDIDATE_COUNT = f"{PREFIX}count"
"""How many candidates count. The two outputs above have more where further tokens tie with the last candidate."""
_BEST_SCORE = f"{PREFIX}best"

_TOKEN_OUTPUTS = (_TOKEN, _BEST_SCORE)
_CANDIDATE_OUTPUTS = (_CANDIDATE_IDS, _CANDIDATE_SCORES, _CANDIDATE_COUNT, _BEST_SCORE)


def with_sampler(decoder: Graph, stages: Sequence[str], vocabulary_size: int) -> Graph:
    """Return a copy of the decoder's graph that also runs these stages of sampling on its logits."""
    model = decoder.copy_model()
    sampler = sampler_model(stages, vocabulary_size, decoder.opset).graph
    settings = sampler.input[1:]  # The first input is the logits, which the decoder gives.
    addition = onnx.GraphProto(
        node=sampler.node, initializer=sampler.initializer, input=settings, output=sampler.output
    )
    model.graph.MergeFrom(addition)
    return decoder.with_model(model)


def graph_inputs(settings: Mapping[str, Array]) -> dict[str, Array]:
    """Return a sampler's settings under the names of the graph's inputs."""
    return {PREFIX + name: value for name, value in settings.items()}


def outputs_to_fetch(sampler: Sampler, stages: Sequence[str]) -> tuple[str, ...]:
    """Return the names of the outputs to read: the token if the graph draws it, and else the candidates."""
    graph_draws = "draw" in stages and sampler.config.sampler is None
    return _TOKEN_OUTPUTS if graph_draws else _CANDIDATE_OUTPUTS


def token_from_outputs(
    outputs: Sequence[Array], sampler: Sampler, settings: Mapping[str, Array], stages: Sequence[str]
) -> int:
    """Return the token, given the outputs that `outputs_to_fetch` names. The host runs the stages that are left."""
    by_name = dict(zip(outputs_to_fetch(sampler, stages), outputs, strict=True))
    check_best_score(by_name[_BEST_SCORE][0])
    if _TOKEN in by_name:
        return int(by_name[_TOKEN][0])
    ids = by_name[_CANDIDATE_IDS][0]
    scores = by_name[_CANDIDATE_SCORES][0]
    count = int(by_name[_CANDIDATE_COUNT][0])
    host_stages = [stage for stage in STAGES if stage not in stages]
    return sampler.finish(ids, scores, count, settings, host_stages)


def sampler_model(stages: Sequence[str], vocabulary_size: int, opset: int) -> onnx.ModelProto:
    """Build a model from one sequence's logits to its candidates, and with the stage "draw" also to its token.

    The bias, the penalty and the stage "top_k" are always in it.
    """
    g = GraphBuilder(opset=opset)
    logits = g.input(LOGITS, np.float32, [1, "wanted", vocabulary_size])
    bias = g.input(f"{PREFIX}bias", np.float32, [1, "bias_width"])
    penalty = g.input(f"{PREFIX}penalty", np.float32, [1, "penalty_width"])
    top_k = g.input(f"{PREFIX}top_k", np.int64, [1])
    top_p = g.input(f"{PREFIX}top_p", np.float32, [1])
    min_p = g.input(f"{PREFIX}min_p", np.float32, [1])
    temperature = g.input(f"{PREFIX}temperature", np.float32, [1])
    uniform = g.input(f"{PREFIX}uniform", np.float32, [1])

    with g.scope(_SCOPE):
        scores = _last_position_scores(g, logits, bias, penalty, vocabulary_size)

        # From here on, a rank is an index into the top k scores, which are sorted best first.
        top_scores, _ = g.op_n(2, "TopK", scores, top_k)
        best_score = g.op("Gather", top_scores, [0])
        log_weights = g.op("Sub", top_scores, best_score)
        weights = g.op("Exp", log_weights)
        kept = g.op("Less", -np.inf, top_scores)
        if "top_p" in stages:
            kept = g.op("And", kept, _within_top_p(g, weights, top_p))
        if "min_p" in stages:
            kept = g.op("And", kept, g.op("LessOrEqual", min_p, weights))
        last_rank = g.op("Max", g.op("Sub", _count_true(g, kept), [1]), [0])

        lowest_score = g.op("Gather", top_scores, last_rank)
        candidate_ids = g.op("NonZero", g.op("LessOrEqual", lowest_score, scores))
        candidate_scores = g.op("Gather", scores, candidate_ids)

        if "draw" in stages:
            rank = _draw_rank(g, log_weights, last_rank, temperature, uniform)
            token = _token_at_rank(g, rank, top_scores, candidate_ids, candidate_scores)
            g.output(token, _TOKEN, np.int64, [1])
        g.output(candidate_ids, _CANDIDATE_IDS, np.int64, [1, "candidates"])
        g.output(candidate_scores, _CANDIDATE_SCORES, np.float32, [1, "candidates"])
        g.output(g.op("Add", last_rank, [1]), _CANDIDATE_COUNT, np.int64, [1])
        g.output(best_score, _BEST_SCORE, np.float32, [1])
    return g.model()


def _last_position_scores(g: GraphBuilder, logits: str, bias: str, penalty: str, vocabulary_size: int) -> str:
    """Return the last position's logits as [vocabulary], with the bias and the repetition penalty applied."""
    last_logits = g.op("Cast", g.op("Gather", logits, -1, axis=1), to=onnx.TensorProto.FLOAT)
    biased = g.op("Add", last_logits, bias)
    is_negative = g.op("Less", biased, 0.0)
    penalised = g.op("Where", is_negative, g.op("Mul", biased, penalty), g.op("Div", biased, penalty))
    return g.op("Reshape", penalised, [vocabulary_size])


def _within_top_p(g: GraphBuilder, weights: str, top_p: str) -> str:
    """Return, for each rank, whether the better ranks together have less than `top_p` of all the weight."""
    cumulative = g.op("CumSum", weights, 0)
    limit = g.op("Mul", top_p, g.op("Gather", cumulative, [-1]))
    weight_before = g.op("Sub", cumulative, weights)
    return g.op("Less", weight_before, limit)


def _draw_rank(g: GraphBuilder, log_weights: str, last_rank: str, temperature: str, uniform: str) -> str:
    """Return the rank, up to `last_rank`, at which the cumulative probability passes the random number `uniform`."""
    tempered_weights = g.op("Exp", g.op("Div", log_weights, temperature))
    cumulative = g.op("CumSum", tempered_weights, 0)
    target = g.op("Mul", uniform, g.op("Gather", cumulative, last_rank))
    rank = _count_true(g, g.op("LessOrEqual", cumulative, target))
    return g.op("Min", rank, last_rank)


def _token_at_rank(g: GraphBuilder, rank: str, top_scores: str, candidate_ids: str, candidate_scores: str) -> str:
    """Return the id of the token with this rank, where tokens of equal score are ranked by their ids."""
    score = g.op("Gather", top_scores, rank)
    is_tied = g.op("Equal", g.op("Reshape", candidate_scores, [-1]), score)
    tied_indexes = g.op("Reshape", g.op("NonZero", is_tied), [-1])
    tied_ids = g.op("Gather", candidate_ids, tied_indexes, axis=1)
    better_count = _count_true(g, g.op("Less", score, top_scores))
    token = g.op("Gather", tied_ids, g.op("Sub", rank, better_count), axis=1)
    return g.op("Reshape", token, [1])


def _count_true(g: GraphBuilder, mask: str) -> str:
    """Return how many elements of a vector are true, as int64 of shape [1]."""
    ones = g.op("Cast", mask, to=onnx.TensorProto.INT32)
    return g.op("Cast", g.op("ReduceSum", ones, [0]), to=onnx.TensorProto.INT64)
