"""`ultra-infer inspect`."""

import re
from collections import defaultdict

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json


def inspect(
    source: flags.Source,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Show a model's inputs, outputs, size and operators, and each backend's objections."""
    from ultra_infer.deploy.description import describe
    from ultra_infer.deploy.resolving import resolve
    from ultra_infer.tools.inspection import inspect_graph

    description = describe(
        source, flags.overrides(source, backend, device, precision, threads, backend_option, trust_code=trust_code)
    )
    deployment = resolve(description)
    with description.origin.blaming():
        reports = {role: inspect_graph(option, backend) for role, option in deployment.all_graphs().items()}
    if as_json:
        graphs = {role: report.to_dict() for role, report in reports.items()}
        only = next(iter(graphs.values())) if len(graphs) == 1 else {}
        say_json({"name": description.name, "task": deployment.task.name, **only, "graphs": graphs})
        return
    say(f"{description.name}: {deployment.task.name}")
    for role, report in reports.items():
        say(f"\n{role}: {report.path}")
        say(f"  size: {report.size_bytes / 1e6:,.1f} MB" + (f", opset {report.opset}" if report.opset else ""))
        for side, infos in (("input", report.inputs), ("output", report.outputs)):
            alike = defaultdict(list)  # A cache has the same tensors for each layer.
            for info in infos:
                alike[re.sub(r"\d+", "", info.name), info.dtype, info.shape].append(info)
            for first, *others in alike.values():
                for info in [first] if len(others) > 3 else [first, *others]:
                    say(f"  {side} {info}" + f", and {len(others)} more like it" * (len(others) > 3))
        if report.operators:
            say(f"  operators: {', '.join(f'{name} {count}' for name, count in report.operators.items())}")
        for name, objections in report.objections.items():
            say(f"  {name}: " + ("\n    ".join(objections).removeprefix(f"{name} ") or "no objections"))
