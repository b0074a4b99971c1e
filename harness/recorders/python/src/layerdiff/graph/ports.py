"""Names for what other engines record, where their modules are not those of transformers.

A port names its modules after the checkpoint, and has one for each convolution, for RoPE and for the stack of experts.
`NAME~2` marks a second meaning of NAME, and the judge decides from each trace which of the two it holds.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Node, ancestors
from layerdiff.graph.weights import Indices, StoredTensor

SECOND_MEANING = "~2"
#: The ops whose first two inputs are queries and keys.
SCORING = ("attention", "general_attention", "choose_keys")
COPIES = ("select", "concat")
ROPES = ("rope", "general_rope")
#: The parts of a path that ports replace with more usual ones.
SYNONYMS = {"transformer": "model", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def turn_pairs_in_place(taps: list[Node]) -> None:
    """transformers may move adjacent pairs apart before RoPE, and leave them so. Other engines never move them.

    The scores are the same either way, so where no tap shows the order, the graph takes that of the weights.
    """
    nodes = ancestors(taps)
    readers = Counter(each for node in nodes for each in node.inputs)
    for node in (node for node in nodes if node.op in SCORING):
        paths = [_path_to_rope(each, COPIES) for each in node.inputs[:2]]
        if all(path and _separates_pairs(path[-1]) for path in paths):
            inner = [each for path in paths for each in (*path, path[-1].inputs[0])]
            if all(readers[each] == 1 and not each.names for each in inner):
                for *_, rope in paths:
                    picked = rope.inputs[0].fields
                    picked["columns"] = picked["columns"].reshape(-1, 2, rope["head_dim"] // 2).swapaxes(1, 2).ravel()
                    rope.op, rope.fields = "general_rope", {"first": 0, **rope.fields, "adjacent": True}


def _path_to_rope(node: Node, through: tuple[str, ...]) -> list[Node]:
    """The nodes through which `node` takes columns from one RoPE, and then that. It is empty if there is none."""
    if node.op in ROPES:
        return [node]
    paths = [path for each in node.inputs if node.op in through and (path := _path_to_rope(each, through))]
    return [node, *paths[0]] if len(paths) == 1 else []


def _separates_pairs(rope: Node) -> bool:
    """Whether its input is a copy in which the columns of each adjacent pair have been moved to the two halves."""
    picked = rope.inputs[0]
    if picked.op != "select" or rope.fields.get("adjacent") or rope["rotary_dim"] != rope["head_dim"]:
        return False
    halves = picked["columns"].reshape(-1, 2, rope["head_dim"] // 2)
    return bool((halves[:, 1] == halves[:, 0] + 1).all())


class Ports:
    """Gives nodes the names that ports have for them. `stored` has the checkpoint's tensors for each parameter of the model."""

    def __init__(self, stored: dict[str, list[StoredTensor]]) -> None:
        self._stored = stored
        self._tensors = {each.name: each for parts in stored.values() for each in parts}
        self._taken: set[str] = set()
        #: The tensors whose modules look rows up, and which a tied head multiplies by as well.
        self._tables: set[str] = set()
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        #: Nodes that nothing reads, by the node that they follow.
        self._beside: dict[Node, list[Node]] = defaultdict(list)

    def named(self, nodes: list[Node]) -> list[Node]:
        """Names the results that transformers has no module for, and adds those that it never computes."""
        for node in nodes:
            self._taken.update(node.names, node.fed)
            if node.op == "embed":
                self._tables.update(part.tensor.name for part in node["weight"].parts)
            for each in node.inputs:
                self._readers[each].append(node)
        rules = dict.fromkeys(SCORING, self._rope) | {
            "conv": self._conv,
            "matmul": self._projection,
            "mul": self._gated_norm,
            "weighted_sum": self._experts,
        }
        for node in nodes:
            if node.op in rules:
                rules[node.op](node)
        nodes = [each for node in nodes for each in (node, *self._beside[node])]
        self._respell(nodes)
        return nodes

    def _name(self, node: Node, name: str) -> None:
        if name not in self._taken:
            self._taken.add(name)
            node.names.append(name)

    def _add(self, after: Node, name: str, **changes: object) -> Node:
        """A copy of `after` with these changes, which follows it in the graph unless its name is taken."""
        node = replace(after, names=[], fed=[], **changes)  # type: ignore[arg-type]
        if name not in self._taken:
            self._beside[after].append(node)
            self._name(node, name)
        return node

    def _part(self, node: Node, name: str, columns: Indices) -> Node:
        fields = {"columns": columns.ravel()}
        return self._add(node, name, op="select", inputs=(node,), width=columns.size, fields=fields)

    def _rope(self, scoring: Node) -> None:
        """An engine turns the rotary part of each head alone, or the whole heads."""
        for side, heads in zip("qk", scoring.inputs, strict=False):
            if not (path := _path_to_rope(heads, (*COPIES, "rms_norm", "scale", "rescale"))):
                continue
            rope, name = path[-1], f"{scoring.module}.{side}_rope"
            if not any(own.endswith("_rope") for each in path for own in each.names):
                self._name(rope, name)
                if rope["rotary_dim"] < rope["head_dim"]:
                    columns = np.arange(rope.width).reshape(-1, rope["head_dim"])[:, rope.fields.get("first", 0) :]
                    self._part(rope, name + SECOND_MEANING, columns[:, : rope["rotary_dim"]])
            if name in rope.names and heads.width != rope.width and _path_to_rope(heads, COPIES):
                self._name(heads, name + SECOND_MEANING)

    def _projection(self, node: Node) -> None:
        """A product with a whole matrix is the result of the module that the checkpoint stores it under."""
        part, *others = node["weight"].parts
        module = part.tensor.name.removesuffix(".weight")
        if part.tensor.name in self._tables:
            return
        if others or part.index is not None or not part.is_whole:
            return
        if module != part.tensor.name and not any(f".{name}".endswith(f".{module}") for name in node.names):
            if "bias" in node.fields or (bias := self._tensors.get(f"{module}.bias")) is None:
                self._name(node, module)
            elif bias.shape == (node.width,):  # Mamba's scan adds the bias of `dt_proj` itself.
                self._add(node, module, fields=node.fields | {"bias": vectors.Whole(bias)})
        # Where a router holds a bare matrix, a port may give it a module, so that it can be quantized.
        if f"{module}.topk_ids" in self._taken:
            self._name(node, f"{module}.proj")
            # Where it returns scores, a port's may be the product alone.
            if module not in node.names:
                self._name(node, module + SECOND_MEANING)

    def _conv(self, node: Node) -> None:
        """transformers calls a function with the weights of one or more modules, side by side."""
        tensors = list(dict.fromkeys(vectors.tensors(node["weight"])))
        if not tensors or not all(each.name.endswith(".weight") for each in tensors):
            return
        own = [vectors.values(vectors.Whole(each)).reshape(each.shape[0], -1).T for each in tensors]
        if len({len(each) for each in own}) > 1:
            return
        if not torch.equal(torch.cat(own, 1).flatten(), vectors.values(node["weight"])):
            return
        modules = [each.name.removesuffix(".weight") for each in tensors]
        if biases := [bias for module in modules if (bias := self._tensors.get(f"{module}.bias"))]:
            node = self._readers[node][0] if self._readers[node] else node
            if node.op != "add" or (added := node.inputs[1].vector) is None or [*vectors.tensors(added)] != biases:
                return
        if len(modules) == 1:
            self._name(node, modules[0])
            return
        widths = [each.shape[0] for each in tensors]
        for module, columns in zip(modules, np.split(np.arange(node.width), np.cumsum(widths)[:-1]), strict=True):
            # A short convolution may also be a module that includes its activation, with the plain one inside it.
            outer = module.removesuffix("1d")
            self._name(self._part(node, module, columns), f"{outer}.conv")
            for activation in (each for each in self._readers[node] if each.op == "silu"):
                self._part(activation, outer, columns)

    def _gated_norm(self, node: Node) -> None:
        """A port's norm may leave the gate to its caller."""
        for norm in node.inputs:
            if norm.op == "rms_norm" and not norm.names and norm.module in node.names:
                self._name(norm, norm.module + SECOND_MEANING)

    def _experts(self, node: Node) -> None:
        """The chosen experts' results, side by side and not yet weighted."""
        results = node.inputs[0]
        block, _, module = results.module.rpartition(".")
        products = (each for each in (results, *results.inputs) if each.op == "expert_matmul")
        # Where some ids stand for no expert, each engine fills their places in its own way.
        if module == "experts" and any(each.inputs[1].op in ("top_k", "choose_experts") for each in products):
            self._name(results, f"{block}.switch_mlp")

    def _respell(self, nodes: list[Node]) -> None:
        """Repeats each name as the checkpoint spells it, and with the usual synonyms."""
        stored = self._stored_modules()

        def spellings(name: str) -> Iterator[str]:
            end = min(at for mark in (":", SECOND_MEANING) if (at := (name + mark).find(mark)) >= 0)
            parts = name[:end].split(".")
            as_stored = [stored.get(".".join(parts[: at + 1]), part) for at, part in enumerate(parts)]
            for other in (as_stored, [SYNONYMS.get(part, part) for part in parts]):
                if (spelled := ".".join(other) + name[end:]) not in self._taken:
                    yield spelled

        for node in nodes:
            # The order says which module encloses which, so each spelling stays beside the name that it repeats.
            node.fed = list(dict.fromkeys(each for name in node.fed for each in (name, *spellings(name))))
            node.names = list(dict.fromkeys(each for name in node.names for each in (name, *spellings(name))))
            self._taken.update(node.names)

    def _stored_modules(self) -> dict[str, str]:
        """The last part of each module's path in the checkpoint, where all of its weights agree on that."""
        found: dict[str, set[str]] = defaultdict(set)
        for path, (tensor, *others) in self._stored.items():
            own, stored = path.split("."), tensor.name.split(".")
            if not others and own[-1] == stored[-1] == "weight" and len(own) == len(stored):
                for at, part in enumerate(stored[:-1]):
                    found[".".join(own[: at + 1])].add(part)
        return {module: parts.pop() for module, parts in found.items() if len(parts) == 1}
