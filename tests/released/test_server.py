"""The server keeps a release's routes, and answers each task on each route as that release did.

The expected replies are recorded from each release by `make_samples.py`. The wording of an error may change, but not
its status, its fields, or the route that it points to.
"""

import base64
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from released.comparing import read_picture, types_of
from released.running import INPUTS, TASKS, deployment_of

TENSORS = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [0.5, -1, 2, 0]}]}
MESSAGES = [{"role": "user", "content": "name a river"}]

pytestmark = pytest.mark.usefixtures("samples")
every_task = pytest.mark.parametrize("task", TASKS)


@pytest.fixture(scope="module")
def server(stored, tmp_path_factory):
    """A client of one server process, which holds a model of each task under the task's name."""
    folder = shutil.copytree(stored, tmp_path_factory.mktemp("served") / "samples")
    sources = [*map(deployment_of, TASKS), "exports/vision-language"]
    command = [sys.executable, "-m", "ultra_infer", "serve", *sources, "--backend", "ort", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not log.endswith("Ready\n"):
                line = process.stderr.readline()
                assert line, log
                log += line
            url = re.search(r"http://127.0.0.1:\d+", log)[0]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            process.communicate(timeout=120)


def without_wording(body):
    """Return a JSON body with types in the place of an error's message, a random id and the server's version."""
    if not isinstance(body, dict):
        return body
    body = dict(body)
    if "error" in body:
        body["points to"] = re.findall(r"/v[12]/[\w/]+", json.dumps(body["error"]))
        if isinstance(body["error"], dict):
            body["error"] = body["error"] | {"message": types_of(body["error"]["message"])}
        else:
            body["error"] = types_of(body["error"])
    if "choices" in body:
        body["id"] = body["id"].partition("-")[0]
    if "extensions" in body:
        body["version"] = types_of(body["version"])
        body["extensions"] = dict.fromkeys(body["extensions"], True)
    return body


def describe_reply(reply: httpx.Response) -> dict:
    content_type = reply.headers.get("content-type", "").partition(";")[0]
    if content_type == "application/json":
        body = without_wording(reply.json())
    elif content_type == "image/png":
        body = read_picture(reply.content)
    elif content_type == "text/event-stream":
        events = re.findall(r"^data: (.*)$", reply.text, re.MULTILINE)
        chunks = [without_wording(json.loads(event)) for event in events[:-1]]
        # How the text is cut into chunks depends on timing.
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        text = "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
        body = {"first": types_of(chunks[0]), "last": chunks[-1], "text": text, "end": events[-1]}
    else:
        body = reply.text
    return {"status": reply.status_code, "type": content_type, "body": body}


def test_the_routes_and_their_fields_are_still_there(server, as_released):
    document = server.get("/openapi.json").json()
    routes = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {})
            route = routes[f"{method.upper()} {path}"] = {content_type: {} for content_type in content}
            schema = content.get("application/json", {}).get("schema", {})
            if "$ref" in schema:
                schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
            route["fields"] = dict.fromkeys(schema.get("properties", ()), True)
    as_released(routes)


@every_task
def test_each_post_route_answers_as_before(server, as_released, task):
    picture = Path(INPUTS[task] if INPUTS[task].endswith(".png") else INPUTS["classify"]).read_bytes()
    predict = f"/v1/models/{task}/predict"
    replies = {
        "predict a picture": server.post(predict, content=picture),
        "predict JSON": server.post(predict, json={"prompt": "a red kite", "seed": 2, "steps": 2}),
        "predict nothing": server.post(predict),
        "predict with a query": server.post(f"{predict}?top_k=1", content=picture),
        "predict a form": server.post(predict, files={"file": picture}),
        "infer": server.post(f"/v2/models/{task}/infer", json=TENSORS),
        "infer a version": server.post(f"/v2/models/{task}/versions/1/infer", json=TENSORS | {"id": "7"}),
        "embeddings": server.post("/v1/embeddings", json={"model": task, "input": ["two rivers", "a town"]}),
        "completions": server.post("/v1/completions", json={"model": task, "prompt": "abc"}),
        "chat": server.post("/v1/chat/completions", json={"model": task, "messages": MESSAGES}),
    }
    as_released({name: describe_reply(reply) for name, reply in replies.items()})


@pytest.mark.parametrize("task", [*TASKS, "absent"])
def test_each_models_metadata_is_as_before(server, as_released, task):
    paths = [f"/v1/models/{task}"]
    for model in (f"/v2/models/{task}", f"/v2/models/{task}/versions/1"):
        paths += [model, f"{model}/ready"]
    as_released({path: describe_reply(server.get(path)) for path in paths})


def test_the_servers_own_routes_answer_as_before(server, as_released):
    paths = ["/v1/models", "/v2", "/v2/health/live", "/v2/health/ready", "/v1/absent", "/v1/embeddings"]
    as_released({path: describe_reply(server.get(path)) for path in paths})


def test_the_metrics_keep_their_names(server, as_released):
    names = re.findall(r"^# TYPE (ultra_infer_\w+) (\w+)$", server.get("/metrics").text, re.MULTILINE)
    as_released({name: kind for name, kind in names if not name.endswith("_created")})


def test_generation_streams_and_takes_pictures_as_before(server, as_released):
    streaming = {"model": "generate", "stream": True, "stream_options": {"include_usage": True}}
    url = "data:image/png;base64," + base64.b64encode(Path(INPUTS["classify"]).read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what is this"}]
    with_picture = {"model": "vision-language", "messages": [{"role": "user", "content": content}]}
    replies = {
        "chat": server.post("/v1/chat/completions", json=streaming | {"messages": MESSAGES}),
        "completions": server.post("/v1/completions", json=streaming | {"prompt": "abc"}),
        "picture": server.post("/v1/chat/completions", json=with_picture),
    }
    as_released({name: describe_reply(reply) for name, reply in replies.items()})
