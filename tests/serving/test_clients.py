"""The clients that users already have, against a real server process."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import support
import ultra_infer as ui
from support import pictures
from support.servers import deployment, serving

pytestmark = pytest.mark.live

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo 🙂"}]


def openai_of(server):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def triton_infer(server, name, arrays, binary):
    from tritonclient import http
    from tritonclient.utils import np_to_triton_dtype

    with http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(name)
        inputs = [
            http.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
            for key, array in arrays.items()
        ]
        names = [output["name"] for output in client.get_model_metadata(name)["outputs"]]
        result = client.infer(name, inputs, outputs=[http.InferRequestedOutput(one, binary) for one in names])
        return {one: result.as_numpy(one) for one in names}


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_the_librarys_tensors(server, configs, binary):
    from tritonclient.utils import InferenceServerException

    arrays = {"half": np.float16([[0.1, -2], [3, 65504]]), "text": np.array(["", "naïve 🙂"], object)}
    arrays |= {"flag": np.array([True, False]), "big": np.array([2**53 + 1, -1])}
    with ui.load(configs["echo"]) as task:
        expected = task.predict(arrays)
    got = triton_infer(server, "echo", arrays, binary)
    assert [text.decode() if binary else text for text in got.pop("text2")] == list(expected.pop("text2"))
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, strict=True)
    with pytest.raises(InferenceServerException, match="'x'"):
        triton_infer(server, "double", {"x": np.ones((1, 3), np.float32)}, binary)


def test_openai_gets_the_librarys_chat_whole_or_streamed(server, configs):
    settings = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "logit_bias": {300: 6}}
    with ui.load(configs["tiny"]) as task:
        expected = task.predict(MESSAGES, ui.GenerationConfig(**settings, top_k=0, min_p=0))
    create, request = openai_of(server).chat.completions.create, {"model": "tiny", "messages": MESSAGES, **settings}
    whole = create(**request)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.stats.prompt_tokens, 8)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    stopped = create(**request, stop=[stop := expected.text[-4:]]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (expected.text.partition(stop)[0], "stop")


def test_chats_at_once_are_each_as_if_alone(server):
    def ask(seed):
        messages = [{"role": "user", "content": "word " * seed + "end"}]
        answer = client.chat.completions.create(model="tiny", messages=messages, seed=seed, max_tokens=10 + 3 * seed)
        return answer.choices[0].message.content

    with openai_of(server) as client, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


def test_openai_gets_completions_json_embeddings_models_and_errors(server, configs):
    import openai

    client, texts = openai_of(server), ["A cat.", "A much longer text about the river and its town."]
    with ui.load(configs["tiny"]) as task:
        expected = [task.session().generate([text], ui.GenerationConfig(temperature=0)).text for text in texts]
    assert [
        one.text for one in client.completions.create(model="tiny", prompt=texts, temperature=0).choices
    ] == expected
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
    answer = client.chat.completions.create(model="tiny", messages=MESSAGES, response_format=shape, max_tokens=50)
    assert json.loads(answer.choices[0].message.content) in ("yes", "no")
    with ui.load(configs["words"]) as task:
        for form in ({}, {"encoding_format": "float"}):
            vectors = [one.embedding for one in client.embeddings.create(model="words", input=texts, **form).data]
            np.testing.assert_allclose(vectors, task.batch_predict(texts), atol=1e-6)
    assert [model.id for model in client.models.list()] == list(configs)
    with pytest.raises(openai.NotFoundError, match="Did you mean 'words'"):
        client.embeddings.create(model="word", input="a")


def test_a_picture_comes_as_a_data_url_and_in_no_other_way(tmp_path, cat):
    import openai

    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What animal is this?"}]
        return openai_of(server).chat.completions.create(model="eyes", messages=[{"role": "user", "content": content}])

    options = {"temperature": 0, "max_new_tokens": 20, "image_splitting": False}
    with serving(deployment(tmp_path, "eyes", model=support.SMOLVLM, options=options)) as server:
        answer = ask("data:image/jpeg;base64," + base64.b64encode(cat.read_bytes()).decode())
        assert "cat" in answer.choices[0].message.content.lower()
        for url in (str(cat), cat.as_uri(), f"{server.url}/v2"):
            with pytest.raises(openai.BadRequestError, match="data"):
                ask(url)
        assert not server.metric("requests_total", route="server_metadata")


def test_a_diffusion_model_answers_with_a_png(tmp_path):
    config = deployment(tmp_path, "paint", model=pictures.DDPM, options={"steps": 2})
    with ui.load(config) as task, serving(config) as server:
        picture = Image.open(io.BytesIO(server.http.post("/v1/models/paint/predict", json={"seed": 1}).content))
        np.testing.assert_array_equal(picture, task.predict(None, seed=1))


def test_requests_made_up_from_the_schema_bring_no_server_error(server, tmp_path):
    document = server.http.get("/openapi.json").json()
    for name, schema in document["components"]["schemas"].items():  # Else nearly all would stop at the model's name.
        if "model" in schema["properties"]:
            schema["properties"]["model"] = {"enum": ["words" if name == "EmbeddingRequest" else "tiny"]}
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        for parameter in operation["parameters"]:
            parameter["schema"]["enum"] = parameter["schema"]["examples"]
    (tmp_path / "api.json").write_text(json.dumps(document))
    flags = ["--url", server.url, "--checks", "not_a_server_error", "--max-examples", 30, "--generation-deterministic"]
    flags += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all", "--request-timeout", 120]
    done = support.python(
        "-c", "from schemathesis.cli import schemathesis as s; s()", "run", "api.json", *flags, cwd=tmp_path
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
    assert server.metric("requests_total", status="400") > 200 and not server.metric("requests_total", status="500")


def test_ray_serve_replicas_answer_the_same_clients(configs, loopback_only):
    with serving(configs["double"], configs["tiny"], "--ray", "local", "--replicas", 2, env=loopback_only) as server:
        assert triton_infer(server, "double", {"x": np.float32([[1, 2]])}, True)["y"].tolist() == [[2, 4]]
        chunks = openai_of(server).chat.completions.create(model="tiny", messages=MESSAGES, temperature=0, stream=True)
        with ui.load(configs["tiny"]) as task:
            expected = task.predict(MESSAGES, ui.GenerationConfig(temperature=0)).text
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_langchains_token_ids_get_a_message_whose_mend_works(server):
    import openai
    from langchain_openai import OpenAIEmbeddings

    settings = {"model": "words", "base_url": f"{server.url}/v1", "api_key": "none"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        # These are the ids of 'hello world' that LangChain would send, after downloading OpenAI's tokenizer.
        OpenAIEmbeddings(**settings).client.create(model="words", input=[[15339, 1917]])
    assert len(OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_query("hello world")) == 384
