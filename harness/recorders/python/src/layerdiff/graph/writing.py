"""Writes a graph as the JSON that docs/graphs.md describes, with one line for each node."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from layerdiff.graph import vectors
from layerdiff.graph.layout import Block
from layerdiff.graph.nodes import Node
from layerdiff.graph.weights import Experts, Indices, Matrix, Part, StoredTensor

FORMAT = {"format": "layerdiff-graph", "version": 1}
#: A list of indices that is this short is written out.
SHORT = 4


def text(header: dict[str, Any], blocks: list[Block]) -> str:
    def lines(block: Block) -> str:
        nodes = ",\n".join(f"    {_json(_node(node))}" for node in block.nodes)
        return f'  {{"layer": {_json(block.layer)}, "nodes": [\n{nodes}\n  ]}}'

    settings = "".join(f" {_json(key)}: {_json(value)},\n" for key, value in (FORMAT | header).items())
    return "{\n" + settings + ' "blocks": [\n' + ",\n".join(map(lines, blocks)) + "\n ]\n}\n"


def tensors(node: Node) -> Iterator[StoredTensor]:
    """The stored tensors that a node reads."""
    for value in node.fields.values():
        matrices = [value[expert] for expert in range(value.count)] if isinstance(value, Experts) else [value]
        yield from (part.tensor for each in matrices if isinstance(each, Matrix) for part in each.parts)
        yield from vectors.tensors(value) if isinstance(value, vectors.Vector) else ()


def steps(formula: Iterable[Iterable[object]]) -> str:
    """The text of a function of the position."""
    return "; ".join(" ".join(map(str, step)) for step in formula)


def _json(value: object) -> str:
    return json.dumps(value, allow_nan=False, ensure_ascii=False)


def _node(node: Node) -> dict[str, Any]:
    links = {
        "aliases": node.names[1:],
        "fed": node.fed,
        "op": node.op,
        "inputs": [each.names[0] for each in node.inputs],
    }
    fields = {key: _value(value) for key, value in node.fields.items()}
    match node.op:
        case "gap":
            fields["width"] = node.width
        case "conv":
            fields["weight"] = {"reshape": [len(node["weight"]) // node.width, node.width], "of": fields["weight"]}
        case "expert_matmul":
            fields = {"experts": node["expert"].count, **fields}
        case "position":
            fields["formula"] = steps(node["formula"])
    return {"name": node.names[0], **{key: value for key, value in links.items() if value}, **fields}


def _value(value: Any) -> Any:
    match value:
        case np.ndarray():
            return _indices(value.astype(np.int64))
        case Experts():
            matrices = [_value(each) for each in value.matrices]
            return matrices if len(matrices) == value.count else matrices[0]
        case Matrix():
            return {"join": [*map(_part, value.parts)]} if value.parts[1:] else _part(value.parts[0])
        case vectors.Numbers():
            number = vectors.scalar(value)
            return value.numbers.tolist() if number is None else {"fill": number, "length": len(value)}
        case vectors.Whole():
            return _tensor(value.tensor)
        case vectors.Taken():
            return {"take": _value(value.indices), "of": _value(value.of)}
        case vectors.Formula(function="join"):
            return {"join": [*map(_value, value.of)]}
        case vectors.Formula():
            operands = [(vectors.scalar(each), each) for each in value.of]
            return {"function": value.function, "of": [_value(each) if one is None else one for one, each in operands]}
        case np.generic():
            return value.item()
    return value


def _tensor(tensor: StoredTensor) -> dict[str, Any]:
    return {"tensor": tensor.name, "shape": list(tensor.shape)}


def _part(part: Part) -> dict[str, Any]:
    written = _tensor(part.tensor) | ({} if part.index is None else {"index": part.index})
    written |= {"transposed": True} if part.transposed else {}
    return written | ({} if part.is_whole else {"rows": _value(part.rows)})


def _indices(indices: Indices) -> list[Any]:
    """As few strided blocks as a greedy search finds."""
    items: list[Any] = []
    while len(indices) > SHORT:
        shape: list[int] = []
        strides: list[int] = []
        size = 1
        while 2 * size <= len(indices):
            # The block so far repeats for as long as each copy lies one stride after the last.
            copies = indices[: len(indices) // size * size].reshape(-1, size)
            stride = int(copies[1, 0] - copies[0, 0])
            count = 1 + int(np.argmin(np.append((np.diff(copies, axis=0) == stride).all(1), False)))
            # Any two blocks are a stride apart, so that alone is no pattern.
            if count == 1 or count == 2 and size > SHORT and 2 * size < len(indices):
                break
            shape, strides, size = [count, *shape], [stride, *strides], size * count
        block = {"start": int(indices[0]), "shape": shape, "strides": strides}
        items += [block] if size > SHORT else indices[:size].tolist()
        indices = indices[size:]
    return items + indices.tolist()
