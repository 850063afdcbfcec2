"""The rules of docs/architecture.md that the import contracts in pyproject.toml cannot state."""

import ast
import re
import tomllib
from collections import defaultdict

import pytest

import support

PACKAGE = support.ROOT / "ultra_infer"
ENTRY_POINTS = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
MODULES = {
    ".".join(path.relative_to(support.ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
}


def homes(group):
    """By each plugin's name, its module, or its package if it has one of its own."""
    return {name: ".".join(target.partition(":")[0].split(".")[:3]) for name, target in ENTRY_POINTS[group].items()}


TASKS, FAMILIES = homes("ultra_infer.tasks"), homes("ultra_infer.models")


def is_inside(module, home):
    return f"{module}.".startswith(f"{home}.")


def is_in_a_family(module):
    return any(is_inside(module, home) for home in FAMILIES.values())


def names_spelt(tree, names):
    """Each of these names that code has as a whole string: to compare with, to match, or as a table's key."""
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return {text for text in texts if text in names}


def modules_imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "code",
    ['if task.task == "ocr": pass', 'x = name in ("a", "ocr")', 'TABLE = {"ocr": 1}', 'match name:\n case "ocr": pass'],
)
def test_the_check_sees_each_way_to_branch_on_a_name(code):
    assert names_spelt(ast.parse(code), TASKS) == {"ocr"}


def test_only_a_task_spells_its_name():
    """A model family also says which task it serves."""
    allowed = {
        # These are Ultralytics' own words, in its metadata.
        *(("ultra_infer.sources.ultralytics", name) for name in ("classify", "detect", "segment")),
        ("ultra_infer.media.documents", "ocr"),  # This is the name of an extra.
        ("ultra_infer.tasks.detect.formats", "ocr"),  # So is this.
        ("ultra_infer.serving.openai_api.audio", "segment"),  # This is OpenAI's word, for a stretch of speech.
        ("ultra_infer.serving.fields", "tag"),  # This is pydantic's word, for the member of a union.
        ("ultra_infer.conformance.families", "tensor"),  # It loads a graph as a user would, and branches on nothing.
    }
    found = {
        (module, name)
        for module, tree in MODULES.items()
        for name in names_spelt(tree, TASKS)
        if not is_inside(module, TASKS[name]) and not is_in_a_family(module)
    }
    assert found <= allowed


def test_only_a_family_spells_its_name_or_its_architectures():
    from ultra_infer.models.families import installed_families

    owners = dict(FAMILIES)
    homes_by_stem = {re.sub(r"_text$|_resnet$|[-_]", "", name): home for name, home in FAMILIES.items()}
    for architecture in installed_families().architectures():
        stem = next(stem for stem in homes_by_stem if architecture.lower().startswith(stem))
        owners[architecture] = homes_by_stem[stem]
    found = {
        (module, name)
        for module, tree in MODULES.items()
        for name in names_spelt(tree, owners)
        if not is_inside(module, owners[name])
    }
    # `layout: detr` is an option of the detect task, for any model with such outputs.
    assert {
        (module, name)
        for module, name in found
        if not (name in ("detr", "rt_detr") and is_inside(module, TASKS["detect"]))
    } == set()


def test_no_shared_code_imports_a_task_or_a_family():
    """An isinstance check is a branch too. The loader needs only to know what to do when no task knows a model."""
    allowed = {("ultra_infer.deploy.resolving", "ultra_infer.tasks.tensor.task_for_bare_graphs")}
    found = set()
    for module, tree in MODULES.items():
        for imported in modules_imported(tree):
            of_a_task = any(is_inside(imported, home) and not is_inside(module, home) for home in TASKS.values())
            if of_a_task or (is_in_a_family(imported) and not is_in_a_family(module)):
                found.add((module, imported))
    assert found == allowed


def test_a_class_name_has_one_meaning():
    """Model families are exempt: each has its own Attention and Block, as its paper does."""
    places = defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body if not is_in_a_family(module) else ():
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(module)
    assert {name: modules for name, modules in places.items() if len(modules) > 1} == {}
