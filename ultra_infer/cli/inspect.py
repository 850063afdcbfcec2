"""The command `ultra-infer inspect`, which describes each graph of a deployment and what each backend says to it."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json
from ultra_infer.cli.overrides import overrides_from_flags

if TYPE_CHECKING:
    from ultra_infer.ir.tensor import TensorInfo
    from ultra_infer.tools.inspection import GraphReport

_MAX_NAMED_NODES = 6
_MAX_SIMILAR_TENSORS = 4
"""With more tensors than this that differ only by a number in their names, only the first is printed."""


def inspect(
    source: flags.Source,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Show a model's inputs, outputs, size and operators, each backend's objections, its placement and verdict."""
    from ultra_infer.deploy.description import describe
    from ultra_infer.deploy.resolving import resolve
    from ultra_infer.tools.inspection import inspect_graph

    overrides = overrides_from_flags(
        source,
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        backend_options=backend_option,
        verify=verify,
        fallback=fallback,
        trust_code=trust_code,
    )
    description = describe(source, overrides)
    deployment = resolve(description)
    with description.origin.locating_errors():
        reports = {role: inspect_graph(option, backend) for role, option in deployment.all_graphs().items()}

    if as_json:
        say_json(_json_report(description.name, deployment.task.name, reports))
        return
    say(f"{description.name}: {deployment.task.name}")
    for role, report in reports.items():
        _print_graph(role, report)


def _json_report(name: str, task_name: str, reports: "dict[str, GraphReport]") -> dict[str, Any]:
    """Return what --json prints. The keys of a model's only graph are also at the top level."""
    graphs = {role: report.to_dict() for role, report in reports.items()}
    document: dict[str, Any] = {"name": name, "task": task_name}
    if len(graphs) == 1:
        document |= next(iter(graphs.values()))
    document["graphs"] = graphs
    return document


def _print_graph(role: str, report: "GraphReport") -> None:
    say(f"\n{role}: {report.path}")
    size_line = f"  size: {report.size_bytes / 1e6:,.1f} MB"
    if report.opset:
        size_line += f", opset {report.opset}"
    say(size_line)

    _print_tensors("input", report.inputs)
    _print_tensors("output", report.outputs)
    if report.operators:
        counts = [f"{operator} {count}" for operator, count in report.operators.items()]
        say(f"  operators: {', '.join(counts)}")

    for backend, objections in report.objections.items():
        # An objection may start with the backend's name, which the line has already.
        text = "\n    ".join(objections).removeprefix(f"{backend} ")
        say(f"  {backend}: {text or 'no objections'}")
    _print_placement(report)


def _print_placement(report: "GraphReport") -> None:
    """Print where the graph runs with the deployment's own settings, and the verdict on that."""
    if report.refusal:
        say(f"  refused: {report.refusal.splitlines()[-1].strip()}")
        return
    for number, piece in enumerate(report.placement, start=1):
        place = f"{piece.backend} on {piece.device}"
        if len(report.placement) == 1:
            say(f"  runs whole with {place}")
            continue
        names = ", ".join(piece.nodes[:_MAX_NAMED_NODES])
        more = f" and {len(piece.nodes) - _MAX_NAMED_NODES} more" if len(piece.nodes) > _MAX_NAMED_NODES else ""
        say(f"  piece {number}: {place}: {names}{more}")
    say(f"  verification: {report.verification or 'none yet'}")


def _print_tensors(label: str, tensors: "list[TensorInfo]") -> None:
    """Print a line for each tensor. Many similar ones share a line, since a KV cache has the same for every layer."""
    similar_tensors = defaultdict(list)
    for tensor in tensors:
        name_without_numbers = re.sub(r"\d+", "", tensor.name)
        similar_tensors[name_without_numbers, tensor.dtype, tensor.shape].append(tensor)

    for group in similar_tensors.values():
        if len(group) > _MAX_SIMILAR_TENSORS:
            say(f"  {label} {group[0]}, and {len(group) - 1} more like it")
            continue
        for tensor in group:
            say(f"  {label} {tensor}")
