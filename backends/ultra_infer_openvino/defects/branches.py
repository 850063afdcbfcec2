"""This rule lets the other rules see the graph that the engine's optimiser sees, where an If has a stored condition."""

import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, is_external, subgraphs
from ultra_infer_openvino.defects.writer import NewNodes, Writer


def _taken_branch(node: Node) -> onnx.GraphProto | None:
    """Return the branch that a stored condition takes, if it is a plain list of nodes."""
    condition = node.constant(0)
    if condition is None or condition.size != 1:
        return None
    branch: onnx.GraphProto = node.attribute("then_branch" if condition.item() else "else_branch")
    has_subgraphs = any(list(subgraphs(inner)) for inner in branch.node)
    has_weight_files = any(is_external(tensor) for tensor in branch.initializer)
    return None if has_subgraphs or has_weight_files or branch.sparse_initializer else branch


def write_out_taken_branch(node: Node) -> NewNodes:
    """Repair an If, by putting the nodes of its branch in its place. The other rules then apply across its edges."""
    branch = _taken_branch(node)
    if branch is None:
        return None
    new = Writer(node)
    new_names = {tensor.name: new.op("Constant", value=tensor) for tensor in branch.initializer}
    for inner in branch.node:
        outputs = new.copy_of(inner, [new_names.get(name, name) for name in inner.input])
        new_names.update(zip(inner.output, outputs, strict=True))
    results = [new.op("Identity", new_names.get(output.name, output.name)) for output in branch.output]
    return new.giving(*results)


RULES = (
    ui.Defect(
        "If",
        "it writes out the branch that a stored condition takes, and fuses wrongly across its edges",
        when=lambda node: _taken_branch(node) is not None,
        repair=write_out_taken_branch,
    ),
)
