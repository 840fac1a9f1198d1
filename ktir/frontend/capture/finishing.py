"""The last steps for a traced graph: tidying it, and importing it as the `torch` stage."""

from collections.abc import Sequence

from torch import fx
from torch_mlir import ir

from ktir.dialect.bindings import to_attribute
from ktir.dialect.module import main_of, set_stage
from ktir.frontend.capture.running import Trace, outputs_of
from ktir.frontend.fx_passes import normalize
from ktir.frontend.fx_passes.complex_pairs import split_complex
from ktir.frontend.fx_passes.control import graphs_in, lift_constants
from ktir.frontend.fx_passes.decompose import decompose
from ktir.frontend.fx_passes.masks import simplify_masks
from ktir.frontend.fx_passes.scalar_indices import keep_indices_in_tensors
from ktir.frontend.importer import import_graph


def _prune_state(traced: Trace) -> None:
    """Keep one placeholder for tensors that are tied, and none for those that are not used."""
    first: dict[int, fx.Node] = {}
    for node, (_, tensor) in traced.state.items():
        if node not in traced.written and first.setdefault(id(tensor), node) is not node:
            node.replace_all_uses_with(first[id(tensor)])
    for node in list(traced.state):
        if not node.users and node not in traced.written:
            del traced.state[node]
            traced.graph.erase_node(node)


def tidy(traced: Trace) -> None:
    """Drops the ops and weights that no result needs, whether or not the sizes vary."""
    graph = traced.graph
    for n, (node, constant) in enumerate(lift_constants(graph).items()):
        traced.state[node] = f"lifted_from_body_{n}", constant
    for each in list(graphs_in(graph)):
        keep_indices_in_tensors(each)
        normalize.drop_no_ops(each)
        normalize.drop_unused(each)
    _prune_state(traced)


def import_function(
    graph: fx.Graph,
    inputs: dict[fx.Node, str],
    weights: dict[fx.Node, str],
    written: Sequence[fx.Node],
) -> ir.Module:
    """The `torch` stage of a graph with static shapes, given the names of its placeholders."""
    for each in list(graphs_in(graph)):
        normalize.drop_no_ops(each)
        split_complex(each)
        simplify_masks(each)
        normalize.drop_unused(each)
    for node in [x for x in weights if not x.users and x not in written]:
        graph.erase_node(node)
    normalize.refuse_inexpressible(graph)
    decompose(graph, {*inputs, *written})
    module = import_graph(graph)

    labels = {node: (name, "input") for node, name in inputs.items()}
    for node, name in weights.items():
        labels[node] = name, "buffer" if node in written else "weight"
    main, order = main_of(module.operation), graph.find_nodes(op="placeholder")
    fields = [dict(zip(("ktir.name", "ktir.kind"), labels[node], strict=True)) for node in order]
    main.attributes["arg_attrs"] = to_attribute(fields)
    if written:
        mutates = [{"ktir.mutates": order.index(node)} for node in written]
        mutates += [{}] * (len(outputs_of(graph)) - len(written))
        main.attributes["res_attrs"] = to_attribute(mutates)
    set_stage(module.operation, "torch")
    return module
