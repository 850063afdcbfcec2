"""Every public name, argument, command, flag, deployment key and task option of a release is still there.

Additions are fine. The listings are recorded from each release by `make_samples.py`. The routes are in test_server.py.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ultra_infer as ui
from released.running import INPUTS, TASKS, deployment_of, item_for, output_of
from ultra_infer import debug, graph

MODULES = ["", ".graph", ".debug", ".conformance", ".serving.ray_serve"]
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__iter__", "__next__", "__len__", "__getitem__", "__contains__")
COMMANDS = "run chat batch serve bench tune inspect export prepare backends cache conformance trace diff"


def describe_default(value):
    """Return a default that is plain data as text. Any other counts only as being there."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str | tuple):
        return repr(value)
    return "an object"


def describe_parameters(function) -> dict:
    """Return how a function may be called, so that one which takes more calls has all of these keys and values."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Built-in constructors have no signature.
        return {}
    parameters = [one for one in parameters if one.name != "self" and not one.name.startswith("_")]
    calls = {}
    required = []
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            calls["*"] = True
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            calls["**"] = True
            continue
        ways = {}
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            ways["default"] = describe_default(parameter.default)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            calls[str(position)] = ways
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            calls[parameter.name] = ways | {"position": position}
        elif parameter.kind is parameter.KEYWORD_ONLY:
            calls[parameter.name] = ways
    return calls | {"required count": len(required)}


def is_ours(value) -> bool:
    return getattr(value, "__module__", "").startswith("ultra_infer")


def describe_members(subject) -> dict:
    """Return the public methods and attributes of a class or an instance, without those that other libraries add."""
    kind = subject if inspect.isclass(subject) else type(subject)
    our_classes = [base for base in kind.__mro__ if is_ours(base)]
    names = {name for base in our_classes for name in vars(base)}
    names |= {name for base in our_classes for name in inspect.get_annotations(base)}
    names |= set(getattr(subject, "__dict__", ()))
    members = {}
    for name in sorted(names):
        if (name.startswith("_") and name not in PROTOCOLS) or name == "model_config":
            continue
        member = getattr(kind, name, None)
        if callable(member) and inspect.isroutine(member) and name not in PROTOCOLS:
            members[name] = describe_parameters(member)
        else:
            members[name] = {}
    return members


def describe_class(kind: type) -> dict:
    bases = [base for base in kind.__mro__[1:] if base.__module__ == "builtins" or base.__name__ in ui.__all__]
    description = {
        "bases": {base.__name__: True for base in bases},
        "members": describe_members(kind),
        "required methods": sorted(getattr(kind, "__abstractmethods__", ())),
    }
    if dataclasses.is_dataclass(kind):
        description["is a dataclass"] = True
    if not issubclass(kind, enum.Enum):  # An enum's constructor differs between versions of Python.
        description["constructor"] = describe_parameters(kind)
    return description


def describe_object(value) -> dict:
    """Return what a caller can do with an object. The name of its class is not public."""
    kinds = [kind.__name__ for kind in (dict, np.ndarray, Image.Image, ui.Task) if isinstance(value, kind)]
    return {"is": dict.fromkeys(kinds, True), "members": describe_members(value) if is_ours(type(value)) else {}}


@pytest.mark.parametrize("name", [f"ultra_infer{suffix}" for suffix in MODULES])
def test_a_module_keeps_its_names(as_released, name):
    module = importlib.import_module(name)
    ui.GenerationConfig()  # Its signature lists its fields only after its first use.
    listing = {}
    # ray_serve has no __all__.
    for public_name in getattr(module, "__all__", ["NAME", "build", "serve"]):
        value = getattr(module, public_name)
        if inspect.isclass(value):
            listing[public_name] = describe_class(value)
        elif inspect.isroutine(value):
            listing[public_name] = describe_parameters(value)
        else:
            listing[public_name] = {}
    as_released(listing)


def test_instances_of_public_classes_keep_their_attributes(samples, as_released):
    option = ui.RuntimeOption("models/perceptron.onnx", backend="ort")
    trace = debug.Trace.load("trace")
    with ui.Runtime(option) as runtime, ui.GraphSet({"model": option}) as graphs:
        instances = {
            "RuntimeOption": option,
            "Runtime": runtime,
            "GraphSet": graphs,
            "GraphSet.signature": graphs.signature("model"),
            "Graph": ui.Graph.load("models/perceptron.onnx"),
            "GraphBuilder": graph.GraphBuilder(),
            "Cache": ui.Cache(),
            "Sampler": ui.Sampler(ui.GenerationConfig()),
            "TracedTensor.statistics": trace.tensors[0].statistics,
        }
        as_released({name: describe_object(instance) for name, instance in instances.items()})


@pytest.mark.parametrize("task", TASKS)
def test_a_task_and_its_result_keep_their_members(samples, as_released, task):
    with ui.load(deployment_of(task), backend="ort") as model:
        result = model.predict(item_for(task))
        facts = {"task": model.task, "takes": model.takes, "repr": repr(model)}
        as_released({"model": describe_object(model), "result": describe_object(result), **facts})


def test_sessions_and_streams_keep_their_members(samples, as_released):
    with ui.load(deployment_of("generate"), backend="ort") as model, model.session() as session:
        stream = model.stream(INPUTS["generate"])
        pieces = list(stream)
        session_stream = session.stream(["abc"])
        generation = session_stream.finish()
        objects = {"session": session, "stream": stream, "session.stream": session_stream, "stats": generation.stats}
        listing = {f"members of {name}": describe_object(value) for name, value in objects.items()}
        as_released(listing | {"text": "".join(pieces), "generation": generation, "position": session.position})


def help_rows(*command: str) -> dict[str, list[str]]:
    """Return the rows of each panel of a command's --help, by the panel's title."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", output_of(*command, "--help"))
    panels: dict[str, list[str]] = {}
    for line in text.splitlines():
        if line.startswith("╭"):
            rows = panels.setdefault(line.strip("╭─╮ "), [])
        elif line.startswith("│"):
            rows.append(line.strip("│ "))
    return panels


@pytest.mark.parametrize("command", ["ultra-infer", *COMMANDS.split()])
def test_a_command_keeps_its_arguments_and_flags(as_released, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "400")  # So that no row is wrapped.
    panels = help_rows() if command == "ultra-infer" else help_rows(command)
    commands = [row.split()[0] for row in panels.pop("Commands", [])]
    arguments = []
    for row in panels.pop("Arguments", []):
        arguments.append({"required": row.startswith("*")})
        if "..." in row:
            arguments[-1]["takes many"] = True
    flags = {}
    required_flags = []
    for row in (row for rows in panels.values() for row in rows):
        spellings = re.match(r"\*?\s*((?:-[-\w]+[\s,]+)+)", row)[1]
        default = re.search(r"\[default: (.*?)\]", row)
        for flag in re.findall(r"-[-\w]+", spellings):
            flags[flag] = {"default": default[1]} if default else {}
            if row.startswith("*"):
                required_flags.append(flag)
    listing = {"commands": dict.fromkeys(commands, True), "arguments": dict(enumerate(arguments)), "flags": flags}
    as_released(listing | {"required flags": sorted(required_flags)})


def schema_keys(node: dict, definitions: dict, path: str = "") -> dict:
    """Return every key under a node of a JSON Schema, by its dotted path, with its default and its choices."""
    if "$ref" in node:
        return schema_keys(definitions[node["$ref"].rpartition("/")[2]], definitions, path)
    keys = {f"{path}={choice}": {} for choice in [*node.get("enum", []), *node.get("examples", [])]}
    for name, child in node.get("properties", {}).items():
        has_default = child.get("default") is not None
        keys[f"{path}.{name}"] = {"default": child["default"]} if has_default else {}
        keys |= schema_keys(child, definitions, f"{path}.{name}")
    for child in [*node.get("anyOf", []), *node.get("oneOf", [])]:
        keys |= schema_keys(child, definitions, path)
    for container in ("items", "additionalProperties"):
        if isinstance(node.get(container), dict):
            keys |= schema_keys(node[container], definitions, f"{path}.*")
    return keys


def test_the_deployment_schema_keeps_its_keys(as_released):
    schema = json.loads((Path(ui.__file__).parents[1] / "configs" / "schema.json").read_text())
    as_released(schema_keys(schema, schema["$defs"]))


OPTIONS = {
    "classify": {"top_k": 1, "activation": "none", "reduce_jpeg": False, "channel_order": "rgb"},
    "detect": {
        "layout": "yolov8",
        "score_threshold": 0.6,
        "iou_threshold": 0.9,
        "max_detections": 1,
        "reduce_jpeg": True,
        "channel_order": "rgb",
    },
    "segment": {"activation": "none", "reduce_jpeg": True, "channel_order": "rgb"},
    "ocr": {
        "channel_order": "rgb",
        "score_threshold": 1.0,
        "pixel_threshold": 1.0,
        "box_threshold": 1.0,
        "turn_threshold": 0.1,
        "unclip_ratio": 0.6,
        "min_side": 192,
        "max_side": 64,
        "normalize": {"mean": [0, 0, 0], "std": [1, 1, 1]},
        "font": "deployments/squares.ttf",
    },
    "embed": {"pooling": "last", "normalize": False, "max_length": 5, "prefix": "query: "},
    "diffuse": {"scheduler": "ddpm", "steps": 1, "seed": 2, "guidance": 1, "negative_prompt": "fog", "size": [4, 4]},
    "generate": {
        "max_new_tokens": 2,
        "seq_len": 25,
        "temperature": 5,
        "top_k": 1,
        "top_p": 0.01,
        "min_p": 0.99,
        "repetition_penalty": 10,
        "logit_bias": {30: 100},
        "seed": 2,
        "stop": "d",
        "json_schema": {"const": 1},
        "ignore_eos": True,
        "echo": True,
        "warming": True,
        "sample_on": "backend",
        "speculate": 3,
        "sampler": lambda ids, logits: int(ids[-1]),
        "image_size": 32,
        "image_splitting": False,
        "channel_order": "rgb",
    },
}
"""Each task's options, with a value that is not the default."""
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "seed", "sampler")
SAMPLING = {"temperature": 2, "seed": 1, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize(("task", "option"), [(task, option) for task in OPTIONS for option in OPTIONS[task]])
def test_a_tasks_option_has_the_same_effect(samples, as_released, task, option):
    options = {option: OPTIONS[task][option]}
    if task == "generate" and option in SAMPLING_OPTIONS:
        options = SAMPLING | options
    with ui.load(deployment_of(task), backend="ort", options=options) as model:
        item = item_for(task)
        if model.takes == "image":
            item = np.asarray(Image.open(item))  # Only an array has a channel order.
        as_released(model.predict(item))


class Doubler(ui.Task):
    """A task as the first release had users write one."""

    task = "doubler"
    takes = "arrays"

    def __init__(self, path):
        self.graph_set = ui.GraphSet({"model": ui.RuntimeOption(path, backend="ort")})
        super().__init__(self.graph_set)

    def predict(self, item, /):
        if not isinstance(item, int):
            raise ui.InputError("an item is a whole number")
        return -2 * float(self.raw_outputs(item)[0][0, 0])

    def example(self):
        return 1

    def raw_outputs(self, item, /):
        return self.graph_set.run("model", {"y": np.full((1, 4), item, np.float32)})


def test_a_subclass_of_task_still_works(samples):
    with Doubler("models/negation.onnx") as task:
        task.warm_up()
        assert task.batch_predict([1, 2, 3]) == [2, 4, 6]
        first, error, last = task.batch_predict([1, "two", 3], errors="return")
        assert (first, last) == (2, 6)
        assert isinstance(error, ui.InputError)
        with pytest.raises(ui.InputError, match="item 1: an item is a whole number"):
            task.batch_predict([1, "two"])
        assert (task.backend_name, task.device, task.precision, task.batch_size) == ("ort", "cpu", "fp32", 1)
        assert task.graph_inputs(5)["model"]["y"].tolist() == [[5] * 4]
        assert repr(task) == "<doubler task on ort, fp32>"
        with pytest.raises(TypeError):
            task.__reduce__()
    with pytest.raises(ui.UltraInferError):
        task.predict(1)
