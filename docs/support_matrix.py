"""Writes support-matrix.md from a run of the operator cases. `make matrix` runs it."""

import itertools
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import ultra_infer as ui
from ultra_infer.base.machine import cpu_name
from ultra_infer.conformance import run_operators
from ultra_infer.contract import registry

ENGINES = ("ort", "openvino")
OUTCOMES = ("right", "warned", "refused", "wrong", "crashed")


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def summary(results):
    counts = Counter(result.outcome for result in results)
    return "all" if set(counts) == {"right"} else ", ".join(f"{counts[o]} {o}" for o in OUTCOMES if counts[o])


def action(rule):
    otherwise = "warns" if rule.warn else "refuses"
    return f"repairs, else {otherwise}" if rule.repair else otherwise


def main():
    runs = {name or "automatic": run_operators(ui.RuntimeOption(backend=name)) for name in (*ENGINES, None)}
    bare = {f"{name}, rules off": run_operators(ui.RuntimeOption(backend=name, defects="ignore")) for name in ENGINES}
    totals = [[name, *(sum(r.outcome == o for r in run) for o in OUTCOMES)] for name, run in (runs | bare).items()]
    groups = [
        {group: summary(found) for group, found in itertools.groupby(run, lambda r: r.group)} for run in runs.values()
    ]
    operators = [[name, *(column[name] for column in groups)] for name in groups[0]]
    everywhere = [name for name, *cells in operators if set(cells) == {"all"}]
    rules = [
        [name, rule.operator.replace("*", "any").replace(" ", ", "), rule.reason.replace("**", "^"), action(rule)]
        for name in ENGINES
        for rule in registry.backend_class(name).defects
    ]
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnx", "onnxruntime", "openvino"))
    parts = [
        "# Support matrix",
        f"`make matrix` writes this page from a run of [the operator cases](conformance.md#the-operator-cases), "
        f"here on {cpu_name()} with {versions}.",
        table(["Backend", *OUTCOMES], totals),
        "## Rules",
        table(["Backend", "Operators", "Defect", "The rule"], rules),
        "## Operators",
        f"Every case is right on both engines for: {', '.join(everywhere)}.",
        table(["Operator", *runs], [row for row in operators if row[0] not in everywhere]),
    ]
    Path(__file__).with_name("support-matrix.md").write_text("\n\n".join(parts) + "\n", "utf-8")


if __name__ == "__main__":
    main()
