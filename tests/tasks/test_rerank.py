import json

import numpy as np
import pytest

import support
import ultra_infer as ui
from support import RERANKER

DOCUMENTS = ["New York is famous for its museums.", "", "Berlin has 3.5 million inhabitants. " * 200, "Zoë 中文 🙂"]
REQUEST = {"query": "How many people live in Berlin?", "documents": DOCUMENTS}


@pytest.fixture(scope="module")
def model():
    with ui.load(RERANKER) as task:
        yield task


def test_the_best_document_comes_first_and_a_batch_is_as_if_each_were_alone(model):
    alone = model.predict(REQUEST)
    assert model.task == "rerank" and alone.indices[0] == 2 and alone.scores == sorted(alone.scores, reverse=True)
    top, nothing = model.batch_predict([REQUEST | {"top_k": 2}, {"query": "a", "documents": []}])
    assert top.indices == alone.indices[:2] and top.scores == pytest.approx(alone.scores[:2], abs=1e-4)
    assert nothing.to_dict() == {"indices": [], "scores": []}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("a query", "this task takes"),
        ({"query": "a", "document": ["b"]}, "Did you mean 'documents'"),
        ({"query": "a", "documents": "b"}, "must be a list"),
        ({"query": "a", "documents": ["b", None]}, r"documents\[1\]"),
        ({"documents": ["b"]}, "query must be a text"),
        ({"query": "a", "documents": ["b"] * 10_001}, "limit is 10,000"),
        ({"query": "a", "documents": ["\udc80"]}, "not valid Unicode"),
    ],
)
def test_a_bad_item_names_its_fault(model, item, message):
    with pytest.raises(ui.InputError, match=message):
        model.predict(item)


def test_arguments_and_rows_give_the_same_ranking(model, tmp_path):
    request = {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}
    reader = model.item_reader()
    (tmp_path / "b.txt").write_text(request["documents"][1])
    assert reader.from_arguments([request["query"], "Cats purr.", str(tmp_path / "b.txt")])[0].value == request
    assert reader.from_arguments([json.dumps(request)])[0].value == request

    rows = '\ufeffQuery;Documents\r\n\r\nWhere is Paris?;"[""Cats purr."", ""Paris is in France.""]"\r\n'
    (tmp_path / "rows.csv").write_bytes(rows.encode())
    support.cli("batch", RERANKER, tmp_path / "rows.csv", "--output", tmp_path / "out.jsonl", check=True)
    assert json.loads((tmp_path / "out.jsonl").read_text())["result"]["indices"] == [1, 0]


@pytest.mark.live
def test_the_scores_are_those_of_sentence_transformers_also_after_it_saves_the_model(engine, tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    with_sigmoid = CrossEncoder(RERANKER, activation_fn=torch.nn.Sigmoid(), max_length=40)
    with_sigmoid.save(str(tmp_path))
    for source, reference in ((RERANKER, CrossEncoder(RERANKER)), (tmp_path, with_sigmoid)):
        expected = reference.predict([(REQUEST["query"], document) for document in DOCUMENTS])
        with ui.load(source, backend=engine) as task:
            result = task.predict(REQUEST)
        assert result.indices == np.argsort(-expected).tolist()
        assert result.scores == pytest.approx(expected[result.indices], rel=1e-4)
