"""Puts the nodes in order, in blocks, and gives each a name."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Node, ancestors
from layerdiff.graph.ports import SECOND_MEANING, Ports

#: Copies and constants are placed just before their first reader.
LATE = ("select", "concat", "constant", "expert_ids", "position")


@dataclass
class Block:
    #: The module of the layer, with the number of its pass if it runs again. The embedding and the head have none.
    module: str | None
    nodes: list[Node] = field(default_factory=list)

    @property
    def layer(self) -> int | None:
        return None if self.module is None else int(self.module.rpartition(".")[2].partition("#")[0])


def blocks(taps: dict[str, Node], layers: set[str], ports: Ports) -> list[Block]:
    """`layers` has the paths of the model's layers."""
    nodes = _in_order(taps)
    _feed(taps, nodes)
    nodes = ports.named(nodes)
    _name(taps, nodes)
    found, waiting = [Block(None)], list[Node]()
    for node in nodes:
        start = re.match(r"(.*?\.\d+)(#\d+)?(?=\.|$)", node.module)
        waiting.append(node)
        if start and start[1] in layers:
            if found[-1].module != start[0]:
                found.append(Block(start[0]))
            found[-1].nodes += waiting
            waiting.clear()
        elif len(found) == 1:
            found[0].nodes.append(waiting.pop())
    found.append(Block(None, waiting))
    # What a layer computes after its output belongs to the next block.
    for block, following in pairwise(found[1:]):
        if (output := taps.get(block.module or "")) in block.nodes:
            end = block.nodes.index(output) + 1
            block.nodes[end:], following.nodes[:0] = [], block.nodes[end:]
    return [block for block in found if block.nodes]


def _in_order(taps: dict[str, Node]) -> list[Node]:
    ordered: dict[Node, None] = {}

    def place(node: Node, module: str) -> None:
        if node not in ordered:
            node.module = module
            for each in node.inputs:
                place(each, module)
            ordered[node] = None

    logits = taps["logits"]
    for node in ancestors([*taps.values()]):
        if (node.names or node.op not in LATE) and node is not logits:
            place(node, node.module)
    place(logits, logits.module)
    return list(ordered)


def _feed(taps: dict[str, Node], nodes: list[Node]) -> None:
    """A module's input is a copy that the first ops in the module get."""
    readers: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.inputs:
            readers.setdefault(node.inputs[0], []).append(node)
    for name, source in taps.items():
        if name not in source.names:
            inside = [
                node for node in readers.get(source, []) if f"{node.module}.".startswith(name.removesuffix(":in") + ".")
            ]
            for node in inside:
                node.fed.append(name)
            source.names += [] if inside else [name]


def _name(taps: dict[str, Node], nodes: list[Node]) -> None:
    """A node that is no tap is named after its module, and its weight or its op."""
    counts = Counter({*taps, *(name for node in nodes for name in node.names)})
    for node in nodes:
        if all(name.endswith(SECOND_MEANING) for name in node.names):
            name = ".".join(filter(None, (node.module, _word(node))))
            counts[name] += 1
            # A number that stands alone would be taken for that of a layer.
            node.names.insert(0, name if counts[name] == 1 else f"{name}{counts[name]}")


def _word(node: Node) -> str:
    if node.op == "expert_matmul":
        return (
            str(node["expert"].matrices[0].parts[0].tensor.name.removesuffix(".weight").rpartition(".")[2]) + ".product"
        )
    if node.op == "conv" and not any(vectors.tensors(node["weight"])):
        return "delayed"
    return str(node.fields.get("function", node.op) if node.op in ("unary", "binary") else node.op)
