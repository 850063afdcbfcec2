"""The steps of the container's recipe, run in a folder in place of an image."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

import support
from support.servers import eventually

RECIPE = support.ROOT / "examples" / "container" / "Dockerfile"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def files_in(folder):
    """A manifest's date is the time of its entry's last use, and is set only where that is allowed."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() if path.name == ".manifest.json" else path.stat().st_mtime_ns for path in files}


def test_the_recipe_starts_offline_writes_nothing_and_answers_its_probes(tmp_path, cat, loopback_only):
    (app := tmp_path / "app").mkdir()
    port = free_port()
    text = RECIPE.read_text().replace("8000", port).replace("8001", "0").replace("0.0.0.0", "127.0.0.1")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands = {}
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)$", text.replace("/app", str(app)), re.MULTILINE):
        if instruction == "COPY":
            *sources, target = rest.split()
            assert all((support.ROOT / source).exists() for source in sources)
            if target.startswith(str(app)):
                shutil.copy(support.ROOT / sources[0], target)
        elif instruction == "ENV":
            environment |= dict(pair.split("=") for pair in rest.split())
        elif instruction == "RUN" and rest.startswith("ultra-infer"):
            subprocess.run(shlex.split(rest), cwd=app, env=environment, check=True)
        elif instruction in ("HEALTHCHECK", "CMD"):
            commands[instruction] = json.loads(rest[rest.index("[") :])

    def is_healthy():
        check = subprocess.run(commands["HEALTHCHECK"], env=environment | loopback_only, capture_output=True)
        return check.returncode == 0

    assert not is_healthy()
    prepared = files_in(app)
    offline = environment | loopback_only | {"HOME": str(app), "XDG_CACHE_HOME": str(app)}
    page = (support.ROOT / "docs" / "operations.md").read_text()
    probes = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    with subprocess.Popen(commands["CMD"], cwd=app, env=offline) as server:
        try:
            eventually(lambda: server.poll() is not None or is_healthy())
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                assert [http.get(probe["httpGet"]["path"]).status_code for probe in probes.values()] == [200, 200]
                answer = http.post("/v1/models/classify/predict", files={"file": cat.read_bytes()}).json()
        finally:
            server.terminate()
    assert "cat" in answer["labels"][0] and server.returncode == 0
    assert files_in(app) == prepared
