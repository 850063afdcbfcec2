"""Standard patterns as ONNX Runtime's own fused operators."""

import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, cached_attention, pruned, quantised_projection, replace_nodes

MICROSOFT = "com.microsoft"
_IN_INT8 = 4
"""The accuracy level at which the activations are rounded to int8 too."""
_BLOCKS = (16, 32, 64, 128, 256)
_HEAD_STEP = 16

Nodes = list[onnx.NodeProto] | None


def fuse_projections(graph: ui.Graph, round_activations: bool) -> ui.Graph:
    """Multiplies by quantised weights as they are stored, with no copy of them in float."""
    if not any(node.op_type == "DequantizeLinear" for node in graph.model.graph.node):
        return graph
    stored, views = {tensor.name: tensor for tensor in graph.model.graph.initializer}, dict[str, onnx.TensorProto]()

    def as_bytes(name: str, *dims: int) -> str:
        view = views[f"{name}/bytes"] = onnx.TensorProto()
        view.CopyFrom(stored[name])
        view.name, view.data_type, view.dims[:] = f"{name}/bytes", onnx.TensorProto.UINT8, dims
        return view.name

    def fuse(node: Node) -> Nodes:
        found = quantised_projection(node)
        if found is None or found.block not in _BLOCKS or not {found.weight, found.zero} <= stored.keys():
            return None
        (rows, columns), new = found.shape, Replacement(node)
        blocks = columns // found.block
        # It starts each row of zero points on a whole byte.
        if blocks * found.bits % 8 or stored[found.weight].int32_data or stored[found.zero].int32_data:
            return None
        operands = [node.input(0), as_bytes(found.weight, rows, blocks, found.block * found.bits // 8), found.scale]
        operands += [] if found.centred else [as_bytes(found.zero, rows, blocks * found.bits // 8)]
        sizes = {"K": columns, "N": rows, "bits": found.bits, "block_size": found.block}
        return new.giving(
            new.op("MatMulNBits", *operands, domain=MICROSOFT, accuracy_level=_IN_INT8 * round_activations, **sizes)
        )

    fused = replace_nodes(graph, fuse)
    if fused is graph:
        return graph
    fused.model.graph.initializer.extend(views.values())
    return _finished(fused)


def fuse_attention(graph: ui.Graph, spec: ui.StateSpec) -> ui.Graph | None:
    """A graph whose presents are its pasts, written in place at each row's length. None unless all can be."""
    sizes = {info.name: (info.shape or (0,))[-1] for info in graph.inputs}
    counts: list[str] = []
    done: list[Node] = []

    def fuse(node: Node) -> Nodes:
        found = cached_attention(node, spec)
        if found is None or sizes[str(node.input(4))] % _HEAD_STEP or node.dtype(4) != "float32":
            return None
        new = Replacement(node)
        if not counts:
            last = new.cast(new.op("Gather", found.positions, -1, axis=1), "int32")
            total = new.op("Add", new.op("ReduceMax", last, keepdims=0), new.cast(1, "int32"))
            counts.extend([last, total])
        parts = [found.query.input(0), found.key.input(0), node.input(2)]
        if (split := node.producer(2)) and split.op_type == "Split" and list(split.proto.output) == parts:
            parts = [split.input(0), None, None]
        heads = {"num_heads": node.attribute("q_num_heads"), "kv_num_heads": node.attribute("kv_num_heads")}
        operands = [*parts, node.input(4), node.input(5), *counts, found.query.input(1), found.query.input(2)]
        done.append(node)
        window = found.window or -1
        return new.giving(
            *new.op_n(
                3, "GroupQueryAttention", *operands, domain=MICROSOFT, do_rotary=1, local_window_size=window, **heads
            )
        )

    fused = replace_nodes(graph, fuse)
    return _finished(_fuse_norms(fused)) if 2 * len(done) == len(spec.tensors) else None


def _fuse_norms(graph: ui.Graph) -> ui.Graph:
    """A residual sum, and the normalisation that follows it."""
    taken: set[Node] = set()

    def fuse(node: Node) -> Nodes:
        if node in taken:
            return []
        users = node.consumers() if node.op_type == "Add" else []
        norm = next((user for user, index in users if user.op_type == "RMSNormalization" and index == 0), None)
        if norm is None or norm.stored_type(1) is None or node.stored_type(1) or norm.attribute("axis", -1) != -1:
            return None
        taken.add(norm)
        inputs, outputs = [*node.proto.input, norm.proto.input[1]], [norm.stem, "", "", node.stem]
        settings = {"domain": MICROSOFT, "epsilon": norm.attribute("epsilon")}
        return [onnx.helper.make_node("SkipSimplifiedLayerNormalization", inputs, outputs, norm.name, **settings)]

    return replace_nodes(graph, fuse)


def _finished(graph: ui.Graph) -> ui.Graph:
    graph = pruned(graph)
    if not any(opset.domain == MICROSOFT for opset in graph.model.opset_import):
        graph.model.opset_import.add(domain=MICROSOFT, version=1)
    return graph
