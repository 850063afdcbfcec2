"""The routes for reranking, classifying and transcribing, against a real server process."""

import pytest

import support
from support import pictures, speech
from support.servers import deployment, serving

QUERY, DOCUMENTS = "Where is Paris?", ["Cats purr.", "Paris is in France.", "Rome is in Italy."]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    settings = {
        "ranker": {"model": support.RERANKER},
        "pairs": {"model": support.RERANKER, "task": "classify_text"},
        "ears": {"model": speech.WHISPER},
        "words": {"model": pictures.MINILM, "options": {"prompts": {"query": "Q: "}}},
    }
    with serving(*(deployment(folder, name, backend="ort", **values) for name, values in settings.items())) as running:
        yield running


def test_jinas_form_of_reranking_agrees_with_predict(server):
    documents = [{"text": text} for text in DOCUMENTS]
    request = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    reply = server.http.post("/v1/rerank", json=request).json()
    plain = server.http.post("/v1/models/ranker/predict", json={"query": QUERY, "documents": DOCUMENTS}).json()
    assert [one["index"] for one in reply["results"]] == plain["indices"][:2] == [1, 2]
    assert [one["relevance_score"] for one in reply["results"]] == plain["scores"][:2]
    assert reply["results"][0]["document"] == documents[1] and reply["usage"]["total_tokens"] == 35
    refused = server.http.post("/v1/rerank", json=request | {"model": "ears"})
    assert refused.status_code == 400 and "/v1/audio/transcriptions" in refused.text


def test_a_classifier_takes_a_pair(server):
    bodies = [{"text": QUERY, "text_pair": text} for text in DOCUMENTS[:2]]
    wrong, right = (server.http.post("/v1/models/pairs/predict", json=body).json()["scores"][0] for body in bodies)
    assert wrong < 0.01 < 0.99 < right


def test_embeddings_take_dimensions_and_a_prompts_name(server):
    def post(**fields):
        return server.http.post("/v1/embeddings", json={"model": "words", "dimensions": 8} | fields)

    named = post(input="a cat", prompt_name="query").json()
    assert named == post(input="Q: a cat").json() and len(named["data"][0]["embedding"]) == 8
    assert post(input="a", prompt_name="other").status_code == post(input="a", dimensions=999).status_code == 400


@pytest.mark.parametrize(
    ("request_parts", "status", "message"),
    [
        ({"files": {"file": b""}, "data": {"model": "ears"}}, 400, "is empty"),
        ({"files": {"file": b"noise"}, "data": {"model": "ears"}}, 400, "not a recording"),
        ({"files": {"file": (None, "/etc/passwd")}, "data": {"model": "ears"}}, 400, "must be an upload"),
        ({"files": {"file": b"a"}}, 400, "model: this field is required"),
        ({"files": {"file": b"a"}, "data": {"model": "ears", "language": "xx"}}, 400, "no language"),
        ({"files": {"file": b"a"}, "data": {"model": "ears", "stream": "true"}}, 400, "stream"),
        ({"files": {"file": b"a"}, "data": {"model": "ears", "timestamp_granularities[]": "word"}}, 400, "segment"),
        ({"json": {"model": "ears"}}, 415, "multipart"),
        ({"content": b"--x\r\nbad", "headers": {"content-type": "multipart/form-data; boundary=y"}}, 400, "form"),
    ],
)
def test_a_bad_upload_names_its_fault(server, request_parts, status, message):
    reply = server.http.post("/v1/audio/transcriptions", **request_parts)
    assert reply.status_code == status and message in reply.json()["error"]["message"]


def test_a_recording_may_be_a_form_or_the_body(server):
    data = speech.short_file().read_bytes()
    by_form = server.http.post("/v1/audio/transcriptions", files={"file": data}, data={"model": "ears"}).json()
    assert "young man" in by_form["text"] == server.http.post("/v1/models/ears/predict", content=data).json()["text"]


@pytest.mark.live
def test_the_openai_client_gets_every_format(server):
    import openai
    from openai.types.audio import TranscriptionVerbose

    audio = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).audio

    def transcribe(**fields):
        return audio.transcriptions.create(model="ears", file=speech.short_file(), **fields)

    text = transcribe(language="en", temperature=0).text
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    (segment,) = TranscriptionVerbose.model_validate(verbose.model_dump()).segments
    assert "young man" in text == segment.text == transcribe(response_format="text").strip()
    assert transcribe(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000")
    assert "young man" in audio.translations.create(model="ears", file=speech.short_file(), prompt="Austen").text


@pytest.mark.live
@pytest.mark.parametrize("client_class", ["Client", "ClientV2"])
def test_coheres_clients_rerank(server, client_class):
    import cohere

    client = getattr(cohere, client_class)(api_key="none", base_url=server.url)
    results = client.rerank(model="ranker", query=QUERY, documents=DOCUMENTS, top_n=2).results
    assert [one.index for one in results] == [1, 2] and results[0].relevance_score > results[1].relevance_score
