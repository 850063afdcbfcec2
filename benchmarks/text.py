"""Embedding texts of mixed lengths beside fastembed and sentence-transformers, and what int8 costs each text task."""

import logging
import random
import statistics
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from harness import THREADS, alone, faster, race, report

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_AS_ONNX = "Xenova/all-MiniLM-L6-v2"
OTHER_EMBEDDERS = ("intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER = "dslim/bert-base-NER"
TEXT_COUNT = 512
MAX_TOKENS = 256


def paragraphs(count=TEXT_COUNT):
    """Paragraphs of Python's language reference, from four words to several hundred, in a fixed random order."""
    found = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    texts = sorted(text for text in found if len(text.split()) > 3)
    return random.Random(0).sample(texts, count)


def load(source, **settings):
    import ultra_infer as ui

    logging.getLogger("ultra_infer.tasks").setLevel(logging.ERROR)  # Some paragraphs are truncated.
    return ui.load(source, threads=THREADS, **settings)


def ours(precision, backend=None):
    return partial(load(MINILM, precision=precision, backend=backend).batch_predict, paragraphs())


def sentence_transformers():
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    return partial(SentenceTransformer(MINILM, device="cpu").encode, paragraphs())


def fastembed():
    """fastembed's own copy of the model is another export of the same weights."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(MINILM_AS_ONNX, allow_patterns=["*.json", "onnx/model.onnx"]))
    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf=MINILM_AS_ONNX), dim=384)
    model = TextEmbedding("minilm", threads=THREADS, specific_model_path=str(folder))
    model.model.tokenizer.enable_truncation(MAX_TOKENS)
    model.model.tokenizer.enable_padding()
    texts = paragraphs()
    return lambda: list(model.embed(texts))


def results_at(source, items, precision, options=None):
    with load(source, precision=precision, backend="ort", options=options or {}) as task:
        return task.batch_predict(items)


def both_precisions(source, items, options=None):
    return zip(*(alone(results_at, source, items, precision, options) for precision in ("int8", "fp32")), strict=True)


def names_and_places():
    """Sentences with entities, made from a few parts."""
    people = ("Angela Merkel", "Wolfgang", "Zoë Müller", "Li Wei", "Amara Okafor", "Mrs Dashwood", "Paris Hilton")
    places = ("Berlin", "New York", "Lake Victoria", "Jordan", "Sussex", "Washington")
    groups = ("Siemens", "the United Nations", "Ajax", "Apple", "the Dutch", "Reuters")
    forms = ("{0} left {2} for {1}.", "In {1}, {2} hired {0} last week.", "Has {0} told {2} about {1}?")
    chooser = random.Random(0)
    return [chooser.choice(forms).format(*map(chooser.choice, (people, places, groups))) for _ in range(200)]


def report_losses():
    for source in (MINILM, *OTHER_EMBEDDERS):
        texts = paragraphs() if source == MINILM else paragraphs(128)
        cosines = [float(got @ expected) for got, expected in both_precisions(source, texts, {"normalize": True})]
        name = f"{source.partition('/')[2]} at int8"
        report(name, "mean cosine to fp32", [statistics.fmean(cosines)], ">= 0.99", f"the lowest is {min(cosines):.3f}")

    texts = paragraphs(400)
    requests = [{"query": " ".join(texts[at].split()[:4]), "documents": texts[at : at + 8]} for at in range(0, 400, 8)]
    rankings = list(both_precisions(RERANKER, requests))
    shifts = [np.abs(np.subtract(got.scores, expected.scores)).mean() for got, expected in rankings]
    same = statistics.fmean(got.indices[0] == expected.indices[0] for got, expected in rankings)
    detail = f"of 50 queries; a logit moves by {np.mean(shifts):.2f} on average"
    report("ms-marco-MiniLM-L6-v2 at int8", "share of best documents kept", [same], detail=detail)

    same = statistics.fmean(got.labels[0] == expected.labels[0] for got, expected in both_precisions(CLASSIFIER, texts))
    report("DistilBERT for SST-2 at int8", "share of labels kept", [same], detail="of 400 texts")

    kept = []
    for got, expected in both_precisions(TAGGER, names_and_places()):
        spans = {(entity.label, entity.start, entity.end) for entity in got.entities}
        kept += [(entity.label, entity.start, entity.end) in spans for entity in expected.entities]
    report("bert-base-NER at int8", "share of entities kept", [statistics.fmean(kept)], detail=f"of {len(kept)}")


def main():
    rivals = {
        "int8": partial(ours, "int8"),
        "fp32": partial(ours, "fp32"),
        "int8 on openvino": partial(ours, "int8", "openvino"),
        "fastembed": fastembed,
        "sentence-transformers": sentence_transformers,
    }
    times = race(rivals, rounds=7)
    detail = f"{TEXT_COUNT / statistics.median(times['int8']):.0f} texts/s"
    faster("all-MiniLM-L6-v2 at int8", times, "int8", "fastembed", 1.5, detail)
    faster("all-MiniLM-L6-v2 at int8", times, "int8", "sentence-transformers", 2)
    faster("all-MiniLM-L6-v2 at int8", times, "int8", "int8 on openvino")
    faster("all-MiniLM-L6-v2 at fp32", times, "fp32", "fastembed")
    faster("all-MiniLM-L6-v2 at fp32", times, "fp32", "sentence-transformers")
    report_losses()
