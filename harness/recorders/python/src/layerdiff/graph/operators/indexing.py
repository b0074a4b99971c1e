"""Operators with indices. Those may be plain numbers, token ids, positions, or a token's choice of experts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from layerdiff.graph.calls import Call, reads
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.masks import Positional
from layerdiff.graph.nodes import Node
from layerdiff.graph.operators.elementwise import elementwise
from layerdiff.graph.operators.moves import moved
from layerdiff.graph.operators.reductions import along
from layerdiff.graph.patterns.positions import offset_of
from layerdiff.graph.patterns.waves import wave_of_table
from layerdiff.graph.weights import Weight


@dataclass(frozen=True)
class ChosenMatrices:
    """The mark of a stack of matrices that has been indexed by each token's experts."""

    stack: Weight
    ids: Node


def _are_known(call: Call, indices: Any) -> bool:
    """Whether the indices are the same whatever the tokens are."""
    tensors = filter(call.labels.has, tree_leaves(indices))
    return all(source.is_positional for each in tensors for source in call.labels.sources(each))


def _rows_of(call: Call, table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`, for a table that is the same for all tokens."""
    graph, (axis, (node,)) = call.graph, call.labels.read(call.labels.of(ids))
    shape, offset = (*ids.shape, *table.shape[1:]), offset_of(node)
    if isinstance(table, Weight) and table.ndim == 3:
        return call.marks.set(torch.zeros(()).expand(shape), ChosenMatrices(table, node))
    if node.problem and node.op != "tokens":
        raise Unreadable(node.problem)
    width = node.width * table[0].numel()
    matrix = table.matrix() if isinstance(table, Weight) and table.ndim == 2 else None
    if matrix and node.op == "tokens":
        ids_to_rows = node["table"].long().numpy()
        # A table may lack the last ids, which then stand for images.
        rows = np.arange(len(table)) if (ids_to_rows == np.arange(len(ids_to_rows))).all() else ids_to_rows
        result = graph.add("embed", [], width, weight=matrix.take(rows.clip(0, len(table) - 1)))
    elif matrix and offset is not None:
        graph.limits.add(len(table) - offset)
        result = graph.add("position_embed", [], width, weight=matrix, offset=offset)
    elif offset is not None and not call.labels.has(table):
        result = wave_of_table(graph, table.reshape(len(table), -1).double().numpy(), offset)
    elif node.is_positional:
        raise Unreadable("a table that is indexed by a function of the position")
    elif matrix:
        result = graph.add("lookup", [node], width, weight=matrix)
    elif table.ndim == 1:
        result = graph.add("gather", [call.labels.node(table), node], width)
    else:
        raise Unreadable("a table that is neither a stored matrix nor a vector")
    return call.gives(result, axis, torch.zeros(shape, dtype=table.dtype))


@reads("embedding")
def embedding(call: Call) -> Any:
    table, ids = call.args[:2]
    return _rows_of(call, table, ids) if call.labels.has(ids) else call.traced(lambda: table[ids])


@reads("index", "index_select")
def index(call: Call) -> Any:
    table = call.args[0]
    indices: Any = call.args[1] if call.name == "index" else [*[None] * (call.args[1] % table.ndim), call.args[2]]
    is_table = not call.labels.token_axes(table.shape) or not call.labels.has(table)
    if is_table and call.labels.has(indices[0]) and len(indices) == 1:
        return _rows_of(call, table, indices[0])
    if not _are_known(call, indices):
        raise Unreadable("rows that are picked by their data")
    return moved(call, 0)


@reads("masked_fill")
def masked_fill(call: Call) -> Any:
    """A causal mask may be filled into a bias for each key. The result then keeps both its labels and the mask's mark."""
    x, mask = call.args[:2]
    known = call.marks.get(mask, Positional)
    if not known or len(call.labels.token_axes(mask.shape)) < 2 or not call.labels.has(x):
        return elementwise(call)
    return call.marks.set(moved(call, 0, 2), known)


@reads("index_put")
def index_put(call: Call) -> Any:
    if not _are_known(call, call.args[1]) or call.argument(3, "accumulate"):
        raise Unreadable("rows that are picked by their data")
    return moved(call, 0, 2)


@reads("gather")
def gather(call: Call) -> Any:
    x, at, ids = call.args[:3]
    if _are_known(call, ids):
        return moved(call, 0)
    (_, values, run), (axis, chosen, _) = along(call, x, at), along(call, ids, at)
    if run < values.width:
        raise Unreadable("a gather in each of several groups")
    call.gives(call.graph.add("gather", [values, chosen], chosen.width), axis, call.run().movedim(at, -1))
    return call.run()


@reads("scatter")
def scatter(call: Call) -> Any:
    x, at, ids, source = call.args
    if _are_known(call, ids) and not call.kwargs:
        return moved(call, 0, 3)
    (axis, old, run), chosen = along(call, x, at), along(call, ids, at)[1]
    new = along(call, source, at)[1] if isinstance(source, Tensor) else call.graph.filled(source, chosen.width)
    if run < old.width or call.kwargs or new.width != chosen.width:
        raise Unreadable("a scatter in each of several groups")
    call.gives(call.graph.add("scatter", [old, chosen, new], run), axis, call.run().movedim(at, -1))
    return call.run()
