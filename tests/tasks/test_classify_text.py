import json
import shutil

import pytest

import support
import ultra_infer as ui
from models import test_against_transformers as tiny
from support import RERANKER, SENTIMENT
from ultra_infer.sources.hub import HubFolder

TEXTS = ["A wonderful film.", "", "Dull, naïve [SEP] and 无聊 🙂", "It goes on and on. " * 200]
PAIR = ("A man plays the guitar.", "Somebody makes music.")


def test_a_checkpoint_with_only_a_vocabulary_file_runs_and_exports(tmp_path):
    support.cli("export", SENTIMENT, "--precision", "int8", "--output", tmp_path / "exported", check=True)
    (tmp_path / "rows.csv").write_text("Text,Text_Pair\nA wonderful film.,\nDull.,And too long.\n")
    support.cli("batch", tmp_path / "exported", tmp_path / "rows.csv", "--output", tmp_path / "out.jsonl", check=True)
    rows = [json.loads(line)["result"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["labels"] for row in rows] == [["POSITIVE", "NEGATIVE"], ["NEGATIVE", "POSITIVE"]]


def test_a_pair_is_a_tuple_or_a_dict():
    with ui.load(RERANKER, task="classify_text") as task:
        pair = task.predict(PAIR)
        assert pair == task.predict({"text": PAIR[0], "text_pair": PAIR[1]}) != task.predict(" ".join(PAIR))
        with pytest.raises(ui.InputError, match="use batch_predict"):
            task.predict(["one", "two", "three"])


def assert_is_as_the_pipeline(source, engine):
    import transformers

    items = [*TEXTS, {"text": PAIR[0], "text_pair": PAIR[1]}]
    expected = transformers.pipeline("text-classification", str(source))(items, top_k=None, truncation=True)
    with ui.load(source, backend=engine) as task:
        assert task.task == "classify_text"
        for result, classes in zip(task.batch_predict(items), expected, strict=True):
            assert result.labels == [one["label"] for one in classes]
            assert result.scores == pytest.approx([one["score"] for one in classes], abs=1e-4)


@pytest.mark.live
def test_the_scores_are_those_of_transformers(engine):
    assert_is_as_the_pipeline(SENTIMENT, engine)


@pytest.mark.live
@pytest.mark.parametrize(("problem", "classes"), [("multi_label_classification", 3), ("regression", 1)])
def test_the_problem_type_decides_the_activation(problem, classes, tmp_path):
    from ultra_infer.conformance.families import _random_model

    config = {"vocab_size": 30522, "max_position_embeddings": 512, "problem_type": problem, "num_labels": classes}
    _random_model("BertForSequenceClassification", tiny.TEXT_ENCODER | config).save_pretrained(tmp_path)
    for name in ("vocab.txt", "tokenizer_config.json"):
        shutil.copyfile(HubFolder(RERANKER, None, ui.Cache()).path(name), tmp_path / name)
    assert_is_as_the_pipeline(tmp_path, "ort")
