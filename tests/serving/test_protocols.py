"""Forms, origins, request ids, deadlines, and Triton's extensions over HTTP."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import support
from support.fragile import ask, fragile
from support.servers import eventually, serving

X = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2.5, 4, 3]}
SITE = "https://app.example.com"


def test_a_form_gives_the_answer_of_its_file(server, cat):
    path = "/v1/models/colours/predict"
    expected = server.http.post(path, content=cat.read_bytes()).json()
    assert server.http.post(path, files={"any name": ("../cat.jpg", cat.read_bytes())}).json() == expected

    for form, message in [
        ({"files": {"file": (None, "cat.jpg")}}, "-F file=@FILE"),
        ({"files": {"file": cat.read_bytes()}, "data": {"colour": "red"}}, "no option 'colour'"),
        ({"files": {"one": b"1", "two": b"2"}}, "Too many files"),
    ]:
        reply = server.http.post(path, **form)
        assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_a_forms_fields_hold_a_text_and_options_and_the_log_has_each_requests_id(tmp_path):
    log = []
    with serving(fragile(tmp_path), log=log, verbose=True) as server:
        form = {"text": (None, "007"), "version": (None, "4")}
        answer = server.http.post("/v1/models/fragile/predict", files=form)
        assert answer.json() == {"text": "007", "twice": 6, "version": 4}
        failed = ask(server, "raise", headers={"X-Request-Id": "from-the-proxy"})
        forged = server.http.get("/absent", headers={"X-Request-Id": "a] %s [b"})
    assert failed.headers["x-request-id"] == "from-the-proxy" and forged.headers["x-request-id"].isalnum()
    assert f"[{answer.headers['x-request-id']}] predict of fragile: 200" in log[0]
    assert "[from-the-proxy] a request failed" in log[0]


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("http://localhost:3000", 200),
        ("http://127.0.0.1:8000", 200),
        ("http://[::1]", 200),
        (SITE, 403),
        ("http://localhost.example.com", 403),
        ("http://127.0.0.1.example.com", 403),
        ("null", 403),
        ("http://[", 403),
    ],
)
def test_without_a_key_only_local_pages_may_call(server, origin, status):
    reply = server.http.post("/v2/models/double/infer", json={"inputs": [X]}, headers={"Origin": origin})
    assert reply.status_code == status and "access-control-allow-origin" not in reply.headers
    assert ("--cors" in reply.text) == (status == 403)


def test_a_proxys_headers_change_nothing(server):
    headers = {"Host": "models.example.com", "X-Forwarded-For": "203.0.113.5"}
    assert server.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize(("key", "strangers_status"), [([], 403), (["--api-key", "k"], 200)])
def test_cors_lets_in_the_named_site_alone(configs, key, strangers_status):
    with serving(configs["double"], "--cors", "HTTPS://App.example.com:443/", *key) as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = server.http.options("/v2/models/double/infer", headers={"Origin": SITE} | asking)
        assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, SITE)
        error = server.http.get("/v1/models/absent", headers={"Origin": SITE})
        assert "x-request-id" in error.headers["access-control-expose-headers"]
        other = server.http.get("/v1/models", headers={"Origin": "https://other.example", "Authorization": "Bearer k"})
        assert other.status_code == strangers_status and "access-control-allow-origin" not in other.headers


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cors", "example.com"], "such as https://"),
        (["--ray", "local", "--grpc-port", "0"], "does not work with --ray"),
        (["--ray", "local", "--model-control"], "does not work with --ray"),
    ],
)
def test_flags_that_cannot_work_are_refused(configs, flags, message):
    done = support.cli("serve", configs["double"], *flags)
    assert done.returncode == 2 and message in done.stderr


def test_a_wrong_route_or_method_is_explained(server):
    assert "Did you mean /v1/chat/completions?" in server.http.post("/chat/completions").json()["error"]["message"]
    assert "/openapi.json" in server.http.get("/v2/nothing/at/all").json()["error"]
    reply = server.http.get("/v1/embeddings")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST") and "takes POST" in reply.text


def test_free_parameters_change_nothing_and_classification_gives_tritons_texts(server):
    free = {"parameters": {"content_type": "np", "priority": 3}}
    outputs = [{"name": "y", "parameters": {"classification": 5, "mine": True}}]
    reply = server.http.post("/v2/models/double/infer", json={"inputs": [X | free], "outputs": outputs} | free)
    texts = ["5.000000:1", "2.000000:0", "8.000000:0", "6.000000:1"]
    assert reply.json()["outputs"] == [{"name": "y", "datatype": "BYTES", "shape": [2, 2], "data": texts}]

    in_shared_memory = X | {"parameters": {"shared_memory_region": "a"}}
    assert "does not implement" in server.http.post("/v2/models/double/infer", json={"inputs": [in_shared_memory]}).text


def test_the_config_and_the_statistics_describe_the_model(server):
    batched, plain = (server.http.get(f"/v2/models/{name}/config").json() for name in ("table", "double"))
    assert (batched["max_batch_size"], batched["input"][0]["dims"]) == (8, [])
    assert (plain["max_batch_size"], plain["output"]) == (0, [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 2]}])

    def counts():
        (entry,) = server.http.get("/v2/models/double/versions/1/stats").json()["model_stats"]
        return [entry["inference_count"], *(entry["inference_stats"][key]["count"] for key in ("success", "fail"))]

    before = counts()
    for tensor in (X, X | {"name": "wrong"}):
        server.http.post("/v2/models/double/infer", json={"inputs": [tensor]})
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [2, 1, 1]
    assert len(server.http.get("/v2/models/stats").json()["model_stats"]) == 6


def connect(server, start):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(start)
    return connection


def dribble(connection):
    """Sends a byte every half second until the server answers or hangs up, and returns what it sent."""
    connection.settimeout(0.5)
    with connection:
        for _ in range(200):
            try:
                connection.sendall(b"a")
                return connection.recv(1000)
            except TimeoutError:
                continue
            except ConnectionError:
                return b""
    raise AssertionError("the connection is still open")


OPEN_HEADERS = b"POST /v2/models/double/infer HTTP/1.1\r\nHost: a\r\nX-Long: "
OPEN_BODY = b"POST /v2/models/double/infer HTTP/1.1\r\nHost: a\r\nContent-Length: 9000\r\n\r\n"


def test_headers_and_bodies_that_never_end_have_a_deadline(server):
    used = connect(server, b"GET /v2/health/live HTTP/1.1\r\nHost: a\r\n\r\n")
    eventually(lambda: used.recv(1000).endswith(b"}"))
    used.sendall(OPEN_HEADERS)
    with ThreadPoolExecutor(3) as pool:
        first, second, body = pool.map(dribble, [connect(server, OPEN_HEADERS), used, connect(server, OPEN_BODY)])
    assert (first, second) == (b"", b"") and body.startswith(b"HTTP/1.1 408")


def test_sigterm_does_not_wait_for_them(configs):
    with serving(configs["double"]) as server, ThreadPoolExecutor(2) as pool:
        replies = pool.map(dribble, [connect(server, OPEN_HEADERS), connect(server, OPEN_BODY)])
        time.sleep(0.5)
        server.process.terminate()
        assert list(replies) == [b"", b""], "a 408 would mean that the usual deadline had ended the body"
        server.process.wait()


def test_an_empty_stop_is_none_and_no_tokens_give_the_echo(server):
    request = {"model": "tiny", "prompt": "Once upon", "temperature": 0}
    replies = [
        server.http.post("/v1/completions", json=request | more).json() for more in ({}, {"stop": ""}, {"stop": [""]})
    ]
    assert len({reply["choices"][0]["text"] for reply in replies}) == 1

    echo = server.http.post("/v1/completions", json=request | {"max_tokens": 0, "echo": True}).json()
    assert (echo["choices"][0]["text"], echo["choices"][0]["finish_reason"]) == ("Once upon", "length")
    assert (echo["usage"]["prompt_tokens"], echo["usage"]["completion_tokens"]) == (2, 0)
    streamed = server.http.post("/v1/completions", json=request | {"max_tokens": 0, "echo": True, "stream": True})
    assert streamed.text.count('"text":"Once upon"') == 1

    too_long = server.http.post("/v1/completions", json=request | {"prompt": "word " * 800})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


def embed(server, inputs, **fields):
    return server.http.post("/v1/embeddings", json={"model": "words", "input": inputs} | fields).json()


def test_embeddings_take_the_models_own_token_ids_and_refuse_others(server):
    hello_world = [101, 7592, 2088, 102]  # These are BERT's ids, as its vocab.txt numbers them.
    expected = embed(server, "hello world")
    assert embed(server, hello_world) == embed(server, [hello_world]) == expected
    for foreign in ([[15339, 1917]], [101, 99_999, 102]):
        assert "check_embedding_ctx_length=False" in embed(server, foreign)["error"]["message"]
    assert "must have 1 to 2,048 texts" in embed(server, [])["error"]["message"]


def test_embeddings_say_which_inputs_were_cut_or_refuse_them(server):
    texts = ["short", "hello " * 600]
    cut = embed(server, texts)
    assert cut["truncated"] == [1]
    as_ids = embed(server, [101, *[7592] * 600, 102])
    assert as_ids["truncated"] == [0]
    assert as_ids["data"][0]["embedding"] == pytest.approx(cut["data"][1]["embedding"], abs=1e-6)

    error = embed(server, texts, truncate=False)["error"]
    assert error["code"] == "context_length_exceeded" and error["message"].startswith("input[1]")
