import json
import os
import pickle
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import support
import ultra_infer as ui
from support.fragile import fragile
from support.servers import deployment, eventually, start
from ultra_infer.deploy.description import describe
from ultra_infer.tools.batch.job import run_job
from ultra_infer.tools.cluster import ON_THIS_MACHINE, without_cloud_lookup

SLOW = """g (float[n, 2] x) => (float[n, 2] y) <int64[2] size = {600, 600}> {
    one = ReduceMean(x) wide = Expand(one, size) square = MatMul(wide, wide) least = ReduceMin(square)
    nothing = Sub(least, least) y = Add(x, nothing) }"""
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
nodes = [cluster.add_node(num_cpus=1, include_dashboard=False) for _ in range(2)]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def results_of(path):
    return sorted((row["key"], row.get("result"), row.get("error")) for row in rows_of(path))


def arrays(folder, count):
    (folder := folder / "inputs").mkdir()
    for index in range(count):
        np.savez(folder / f"{index:04}.npz", x=np.float32([[index, 1]]))
    (folder / "junk.npz").write_bytes(b"junk")
    return folder


def run(source, inputs, **settings):
    run_job(describe(source, settings), inputs, output := inputs.with_name("out.jsonl"))
    return rows_of(output)


def test_after_kill_9_the_same_command_leaves_every_input_exactly_once(tmp_path):
    output, model = tmp_path / "out.jsonl", support.save(SLOW, tmp_path / "m.onnx")
    command = ["batch", model, arrays(tmp_path, 400), "--output", output, "--backend", "ort", "--json"]
    with start(*command) as process:
        eventually(lambda: output.exists() and output.stat().st_size > 1000)
        process.kill()
    with output.open("a") as file:
        file.write('{"key": "0399.npz", "inp')
    summary = json.loads(support.cli(*command).stdout)
    assert 0 < summary.pop("resumed") < 401 and summary == {"inputs": 401, "failed": 1}
    *good, junk = results_of(output)
    assert good == [(f"{index:04}.npz", {"y": [[index, 1]]}, None) for index in range(400)]
    assert "junk.npz" in junk[2]


def test_it_adds_new_inputs_but_refuses_another_model_and_a_strangers_file(tmp_path):
    model, inputs = support.save(support.DOUBLE, tmp_path / "m.onnx"), arrays(tmp_path, 2)
    first = run(model, inputs)
    np.savez(inputs / "new.npz", x=np.ones((1, 2)))
    assert (rows := run(model, inputs, backend="openvino"))[:-1] == first and rows[-1]["key"] == "new.npz"
    with pytest.raises(ui.ConfigError, match="different model"):
        run(support.save(support.DOUBLE.replace("Add", "Mul"), model), inputs)
    (tmp_path / "out.jsonl.job").unlink()
    with pytest.raises(ui.ConfigError, match="not known what wrote it"):
        run(model, inputs)
    assert rows_of(tmp_path / "out.jsonl") == rows


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", 'key,prompt,seed\na,"Héllo, you",1\nb,Bye,2\n'),
        ("excel.csv", "sep=;\r\nkey;prompt;seed\r\na;Héllo, you;1\r\nb;Bye;2\r\n"),
        ("ROWS.CSV", "\ufeff Seed ;KEY;Prompt;\r\n1;a;Héllo, you;\r\n;;;\r\n\r\n2;b ;Bye;"),
        ("rows.jsonl", '{"key": "a", "prompt": "Héllo, you", "seed": 1}\r\n\n{"Key": "b", "prompt": "Bye", "seed": 2}'),
    ],
)
def test_rows_as_people_save_them_give_the_librarys_answers(tiny, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    settings = {"precision": "fp32", "options": {"max_new_tokens": 5}}
    with ui.load(tiny, **settings) as task:
        texts = [task.predict(p, ui.GenerationConfig(seed=s)).text for s, p in enumerate(["Héllo, you", "Bye"], 1)]
    rows = run(tiny, tmp_path / name, **settings)
    assert [(row["key"], row["result"]["text"]) for row in rows] == list(zip("ab", texts, strict=True))
    assert all(row["seconds"] > 0 and row["peak_memory_bytes"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"key,file\na,inputs/0000.npz\na,inputs/junk.npz", "rows 1 and 2 have the same key"),
        (b"file\none.npz\ntwo.npz", r"(?s)do not exist \(2\).*one.npz.*two.npz"),
        (b"key,fiel\na,b", "line 2.*Did you mean 'file'"),
        (b"key,file\na,b,c", "3 cells for 2 columns"),
        (b"file\ncaf\xe9.npz", "not UTF-8"),
        (b"key,file\n", "no inputs"),
    ],
)
def test_bad_rows_are_refused_before_anything_is_written(tmp_path, content, message):
    arrays(tmp_path, 1)
    (tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(ui.InputError, match=message):
        run(support.save(support.DOUBLE, tmp_path / "m.onnx"), tmp_path / "rows.csv")
    assert not list(tmp_path.glob("out.*"))


def test_dumps_stay_in_the_outputs_folder_whatever_the_key(tmp_path):
    arrays(tmp_path, 2)
    (tmp_path / "rows.csv").write_text("key,file\n../up,inputs/0000.npz\n../UP,inputs/0001.npz")
    rows = run(support.save(support.DOUBLE, tmp_path / "m.onnx"), tmp_path / "rows.csv", dumps=["model"])
    assert {Path(row["dumps"]).parent.name for row in rows} == {"out.jsonl.files"}
    assert [next(iter(np.load(tmp_path / row["dumps"]).values())).tolist() for row in rows] == [[[0, 2]], [[2, 2]]]


def test_a_task_pickles_as_its_configuration(tiny):
    with ui.load(tiny, options={"temperature": 0, "max_new_tokens": 4}) as task:
        packed = pickle.dumps(task)
        with pickle.loads(packed) as copy:
            assert copy.predict("Hi").tokens == task.predict("Hi").tokens and len(packed) < 5000


@contextmanager
def two_nodes(environment):
    """Yields the cluster's address, and the process of each node."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=os.environ | environment, **pipes) as cluster:
        address, *pids = cluster.stdout.readline().decode().split()
        yield address, *(psutil.Process(int(pid)) for pid in pids)


def workers_of(node):
    found = []
    for process in node.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("_BlockRunner" in " ".join(process.cmdline()))
    return found


@pytest.mark.live
def test_two_ray_nodes_give_the_rows_of_a_local_run_though_a_worker_is_killed(tmp_path, loopback_only):
    config, inputs = deployment(tmp_path, "slow", model=SLOW, backend="ort"), arrays(tmp_path, 1500)
    here, there = tmp_path / "here.jsonl", tmp_path / "there.jsonl"
    environment = loopback_only | ON_THIS_MACHINE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        without_cloud_lookup() as home,
        two_nodes(environment | home) as (address, head, other),
        start("batch", config, inputs, "--output", there, "--ray", address, env=environment) as job,
    ):
        eventually(lambda: there.exists() and there.stat().st_size and workers_of(head))
        eventually(lambda: workers_of(other))[0].kill()
        assert address.startswith("127.0.0.1:") and len(there.read_text().splitlines()) < 1000
    assert job.returncode == 0
    support.cli("batch", config, inputs, "--output", here, check=True)
    assert results_of(there) == results_of(here)


@pytest.mark.live
def test_ray_local_starts_a_cluster_of_its_own(tmp_path, loopback_only):
    model, output = support.save(support.DOUBLE, tmp_path / "m.onnx"), tmp_path / "out.jsonl"
    done = support.cli("batch", model, arrays(tmp_path, 5), "--output", output, "--ray", "local", env=loopback_only)
    assert done.returncode == 0, done.stderr
    assert [result for _, result, _ in results_of(output)] == [*({"y": [[2 * i, 2]]} for i in range(5)), None]


def test_a_row_that_crashes_or_hangs_the_worker_fails_alone_and_is_named(tmp_path):
    (tmp_path / "rows.csv").write_text("key,text\na,one\nb,crash\nc,three\nd,hang\ne,five")
    config, output = fragile(tmp_path, serve={"timeout_s": 3}), tmp_path / "out.jsonl"
    done = support.cli("batch", config, tmp_path / "rows.csv", "--output", output, "--backend", "ort", "--json")
    assert json.loads(done.stdout) == {"inputs": 5, "resumed": 0, "failed": 2}
    assert "crashed (Segmentation fault) on the row 'b'" in done.stderr and "3 seconds on the row 'd'" in done.stderr
    assert [row.get("result", {}).get("twice") for row in rows_of(output)] == [6, None, 10, None, 8]


def test_a_result_is_not_kept_for_another_file_of_the_same_name(tmp_path):
    model, inputs = support.save(support.DOUBLE, tmp_path / "m.onnx"), arrays(tmp_path, 2)
    first = run(model, inputs)
    copy = shutil.copytree(inputs, tmp_path / "copy", copy_function=shutil.copyfile)
    assert run(model, copy) == first

    np.savez(copy / "0001.npz", x=np.float32([[7, 7]]))
    with pytest.raises(ui.ConfigError, match="0001.npz is not the file.*delete that line"):
        run(model, copy)
    (tmp_path / "out.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in first if row["key"] != "0001.npz"))
    assert run(model, copy)[-1]["result"] == {"y": [[14, 14]]}
    assert len(run(model, copy)) == len(first)


def test_links_are_followed_once_and_other_files_are_counted_and_named(tmp_path, caplog):
    (folder := tmp_path / "job" / "folder").mkdir(parents=True)
    (folder / "linked").symlink_to(arrays(tmp_path, 1))
    (folder / "loop").symlink_to(folder.parent)
    (folder / "gone.npz").symlink_to("nowhere")
    (folder / "paper.pdf").touch()
    output = folder / "out.jsonl"
    for _ in range(2):
        run_job(describe(support.save(support.DOUBLE, tmp_path / "m.onnx"), {}), folder, output)
    assert [row["key"] for row in rows_of(output)] == ["linked/0000.npz", "linked/junk.npz"]
    assert caplog.text.count("skipped (3): gone.npz, loop, paper.pdf\n") == 2


def test_a_number_that_may_have_a_thousands_separator_is_refused(tiny, tmp_path):
    rows, settings = tmp_path / "rows.csv", {"options": {"max_new_tokens": 1}}
    rows.write_text("key;prompt;Seed\n1.000;2.000;3\nb;Hi;2.000")
    with pytest.raises(ui.InputError, match="line 3: Seed: 2.000 may mean 2 or 2000"):
        run(tiny, rows, **settings)
    rows.write_text(rows.read_text().replace(";", ","))
    assert [row["input"]["seed"] for row in run(tiny, rows, **settings)] == [3, 2]
