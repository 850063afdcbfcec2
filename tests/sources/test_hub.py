"""Models from a hub on the loopback address, which speaks to the real client and fails when it is told to."""

import hashlib
import http.server
import json
import re
import threading

import pytest

import support

COMMIT = "c0ffee" * 6 + "c0ff"
NEGATE = "g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"
REPOSITORIES = {
    "owner/several": {
        "onnx/double.onnx": support.model(support.DOUBLE).SerializeToString(),
        "onnx/negate.onnx": support.model(NEGATE).SerializeToString(),
    },
    "short": {"model.onnx": support.model(support.DOUBLE).SerializeToString()},
    "owner/copy": {"model.onnx": b"", "config.json": b'{"_name_or_path": "owner/original"}'},
    "owner/original": {
        "modules.json": json.dumps(
            [
                {"type": f"sentence_transformers.models.{kind}", "path": path}
                for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling")]
            ]
        ).encode(),
        "1_Pooling/config.json": b'{"pooling_mode_cls_token": true}',
    },
}
RUN = "import sys, ultra_infer as ui; print(ui.load(sys.argv[1]).predict({'x': [[1.0, 2.0]]})['y'].tolist())"
POOLING = """
import ultra_infer as ui
from ultra_infer.sources import hub, sentence_transformers
print(sentence_transformers.embed_options(hub.HubFolder("owner/copy", None, ui.Cache()), ui.Cache()).get("pooling"))"""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        listing = re.fullmatch(r"/api/models/(.+)/revision/\w+", self.path)
        download = re.fullmatch(r"/(.+)/resolve/\w+/(.+)", self.path)
        files = REPOSITORIES.get((listing or download)[1]) if listing or download else None
        failures = [status for part, status in self.server.failures.items() if part in self.path]
        body = b"{}"
        if files and not failures:
            info = {"id": "", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(info).encode() if listing else files[download[2]]
        self.send_response(failures[0] if failures else 200 if files else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_cache):
    """Its `failures` has the status to give, by a part of the path."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failures = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def test_a_short_name_and_one_file_of_several_both_load(hub):
    assert support.python("-c", RUN, "short").stdout == "[[2.0, 4.0]]\n"
    assert "as in owner/several/FILE" in support.python("-c", RUN, "owner/several").stderr
    assert support.python("-c", RUN, "owner/several/onnx/negate.onnx").stdout == "[[-1.0, -2.0]]\n"
    assert "Did you mean 'onnx/negate.onnx'" in support.python("-c", RUN, "owner/several/negate.onnx").stderr


def test_offline_what_we_fetched_is_found_with_our_cache_empty_and_by_the_hubs_client(hub, tmp_path):
    support.python("-c", RUN, "short", check=True)
    offline = {"HF_HUB_OFFLINE": 1, "ULTRA_INFER_CACHE": tmp_path / "another"}
    assert support.python("-c", RUN, "short", env=offline).stdout == "[[2.0, 4.0]]\n"
    support.python(
        "-c", "import huggingface_hub as h; h.hf_hub_download('short', 'model.onnx')", env=offline, check=True
    )


@pytest.mark.parametrize(
    ("status", "mend"),
    [(401, "hf auth login"), (403, "gated model's terms"), (404, "no such model"), (429, "Wait"), (503, "again later")],
)
def test_each_refusal_names_its_mend(hub, status, mend):
    hub.failures["/api/"] = status
    done = support.cli("prepare", "short")
    assert done.returncode == 2 and f"answers {status}" in done.stderr and mend in done.stderr


def test_prepare_says_that_it_could_not_look_for_a_newer_revision(hub):
    support.cli("prepare", "short", "--backend", "ort", check=True)
    hub.failures["/api/"] = 401
    done = support.cli("prepare", "short", "--backend", "ort")
    assert done.returncode == 0 and "warning" in done.stderr and "hf auth login" in done.stderr


@pytest.mark.parametrize(("place", "status"), [("/api/models/owner/original", 503), ("1_Pooling", 403)])
def test_a_passing_failure_is_not_remembered_as_a_missing_file(hub, place, status):
    hub.failures[place] = status
    assert "check `options.pooling`" in support.python("-c", POOLING).stderr
    hub.failures.clear()
    assert support.python("-c", POOLING).stdout == "cls\n"
