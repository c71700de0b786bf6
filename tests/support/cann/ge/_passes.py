"""What GE's preparation and first passes do to a graph. Each function names the part of GE that it follows."""

import os
import tempfile

from ge.error import GeError
from ge_builder import formats
from ge_builder.analysis.state import State
from ge_builder.ir import Node
from ge_builder.ir.graph import with_ancestors
from ge_builder.ops.registry import prototype

_KEEP = {"no_need_constant_folding", "_cannot_be_deleted"}


def compiled(graph):
    parsed = _parse(graph)
    _check_ref_operators(parsed)
    _move_variables_into_loops(parsed)
    _add_inner_identities(parsed)
    for member in (parsed, *parsed.subgraphs()):
        _drop_forwarding_nodes(member, member is not parsed)
        _prune(member)
        _reorder(member)
        member.edited()
    return parsed


def changes_format_of(graph):
    """VariableOpPass: a variable that is only ever converted is stored converted."""
    variables = [node for node in graph.nodes if node.op_type == "Variable"]
    readers = {node.name: {reader.op_type for reader, _ in graph.consumers(node.outputs[0])} for node in variables}
    return {name for name, types in readers.items() if types and types <= {"Cast", "TransData"}}


def _parse(graph):
    model = type(graph._model)()
    model.CopyFrom(graph._model)
    for op in (op for member in model.graph for op in member.op):
        if op.type == "Variable":
            op.attr.pop("value", None)  # GE initialises no variable from it
        if "location" in op.attr and op.type == "FileConstant":
            op.attr["file_path"].s = op.attr["location"].s
            del op.attr["location"]
    with tempfile.TemporaryDirectory() as folder:
        if (graph._folder / "air_weight").exists():
            folder = graph._folder
        path = os.path.join(folder, "parsed.air")
        with open(path, "wb") as file:
            file.write(model.SerializeToString())
        parsed = formats.load(path)
    parsed.folder = os.sep  # GE reads a weight from anywhere, and knows nothing of our working directory
    return parsed


def _references(node):
    outputs = {port.name for port in node.proto.outputs}
    return [value for (port, _), value in zip(node.input_ports(), node.inputs, strict=False) if port.name in outputs]


def _check_ref_operators(graph):
    """GraphPrepare::CheckRefOp"""
    for node in graph.nodes:
        if any(value and value.node.op_type in ("Const", "Constant") for value in _references(node)):
            raise GeError(f"E19999: {node.name} writes to a constant")


def _move_variables_into_loops(graph):
    """SplitVariableIntoSubgraphPass: whatever a body returns, the loop value is the variable."""
    for loop in (node for node in graph.nodes if node.op_type == "While"):
        for slot, value in enumerate(loop.inputs):
            if value.node.op_type in ("Variable", "RefData"):
                body = loop.subgraphs[1]
                body.net_output.control_inputs = [*body.net_output.control_inputs, body.outputs[slot].node]
                body.net_output.inputs[slot] = body.inputs[slot].outputs[0]


def _add_inner_identities(graph):
    """InnerIdentityAddPass: a write to an ordinary tensor goes to a copy, which the readers that follow it see."""
    buffers = State(graph).buffer
    for node in graph.ordered():
        for value in (value for value in _references(node) if value and value not in buffers):
            slot = node.inputs.index(value)
            copy = Node(f"inner_{node.name}_{slot}", prototype("Identity"), [value], dict.fromkeys(_KEEP, True), 1)
            graph.nodes.insert(graph.nodes.index(node), copy)
            node.inputs[slot] = copy.outputs[0]
            written = node.outputs[[port.name for port in node.proto.outputs].index(node.proto.inputs[slot].name)]
            for other in graph.nodes:
                if other is not node and node in with_ancestors([other]):
                    other.inputs = [written if operand is value else operand for operand in other.inputs]


def _is_dropped(graph, node, is_subgraph):
    """IdentityPass and RemoveNoUseIdentity; ReshapeRemovePass and DimensionAdjustPass; CastRemovePass"""
    if node.op_type in ("Reshape", "Squeeze", "Unsqueeze", "ExpandDims", "Cast"):
        # A view of another shape also shares its operand's memory on a board, which this device can't imitate.
        x, y = node.inputs[0].type, node.outputs[0].type
        return x.typed and x.static and (x.dtype, x.shape) == (y.dtype, y.shape)
    if node.op_type not in ("Identity", "IdentityN"):
        return False
    readers = [reader for reader, _ in graph.consumers(node.outputs[0])]
    ends = ("Data", "NetOutput") if is_subgraph else ()
    at_border = any(other.subgraphs or other.op_type in ends for other in (node.inputs[0].node, *readers[:1]))
    return not (at_border or node.attrs.keys() >= _KEEP)


def _drop_forwarding_nodes(graph, is_subgraph):
    for node in [node for node in graph.ordered() if _is_dropped(graph, node, is_subgraph)]:
        operand = dict(zip(node.outputs, node.inputs, strict=False))
        graph.nodes.remove(node)
        for other in graph.nodes:
            if node in other.predecessors():
                handed_on = node.predecessors() if node in other.control_inputs else node.control_inputs
                other.inputs = [operand.get(value, value) for value in other.inputs]
                other.control_inputs = [n for n in dict.fromkeys([*other.control_inputs, *handed_on]) if n is not node]


def _prune(graph):
    """PrunePass: what stays leads to the NetOutput, or to an in-place operator that nothing follows."""
    followed = {before for node in graph.nodes for before in node.predecessors()}
    ends = [node for node in graph.nodes if node.op_type == "NetOutput" or (_references(node) and node not in followed)]
    live = with_ancestors([*ends, *graph.inputs])
    graph.nodes = [node for node in graph.nodes if node in live]


def _reorder(graph):
    """A board may run nodes in any order that the edges allow; this one is far from that of their creation."""
    graph.nodes.reverse()
    graph.nodes.sort(key=lambda node: node.op_type == "NetOutput")
    graph.nodes = graph.ordered()
