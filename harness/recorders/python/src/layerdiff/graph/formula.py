"""Reads a plain torch function as a run of ops, in the fields of a saved case. It needs no transformers."""

import graphlib
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layerdiff.graph import vectors, writing
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.labels import Labels, TokenAxis
from layerdiff.graph.lowering import lower
from layerdiff.graph.nodes import Builder, Node, Pattern, ancestors
from layerdiff.graph.patterns import PATTERNS, activations, norms
from layerdiff.graph.tracer import Tracer
from layerdiff.graph.weights import Experts, Indices, Matrix, StoredTensor, Weight

Shape = tuple[int, ...]
#: The formula is read at a prime number of tokens from this one on.
MIN_TOKENS = 11
#: The scale of a norm or an activation assumes f32 inside it. In 16 bits, a kernel may round after each op that the
#: formula spells out, so those ops stay apart.
_WHOLE_OPS = [each for module in (activations, norms) for each in vars(module).values() if isinstance(each, Pattern)]
_PATTERNS_IN_16_BITS = [each for each in PATTERNS if each not in _WHOLE_OPS]


@dataclass(frozen=True)
class _Given(StoredTensor):
    """A weight that has values of its own, and needs no stand-in."""

    numbers: NDArray[np.float32] = field(kw_only=True, compare=False)

    def values(self, places: Indices) -> Tensor:
        return torch.from_numpy(self.numbers.ravel()[places])


@dataclass
class Stages:
    """A run of ops. The last is a copy of the one before it, which has all results side by side."""

    #: The shape of one token's row of each result.
    outputs: list[Shape]
    settings: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, NDArray[Any]] = field(default_factory=dict)

    def put(self, key: str, value: Any, weights: Mapping[str, NDArray[np.float32]]) -> None:
        match value:
            case np.ndarray():
                self.tensors[key] = value.astype(np.uint32)
            case Experts():
                self.settings[f"{key}s"] = str(value.count)
                for expert in range(value.count):
                    self.put(f"{key}.{expert}", value[expert], weights)
            case Matrix():
                rows = self.tensors[f"{key}.values"] = _rows(value, weights)
                for part, setting in (("format", "f32"), ("rows", len(rows)), ("columns", rows.shape[1])):
                    self.settings[f"{key}.{part}"] = str(setting)
            case _ if isinstance(value, vectors.Vector):
                values = self.tensors[key] = vectors.values(value).float().numpy()
                # One value may stand for a learned number, such as the factor of `scale`.
                self.settings |= {key: str(float(values[0]))} if len(values) == 1 else {}
            case _:
                self.settings[key] = str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def _rows(matrix: Matrix, weights: Mapping[str, NDArray[np.float32]]) -> NDArray[np.float32]:
    parts = []
    for part in matrix.parts:
        whole = weights[part.tensor.name] if part.index is None else weights[part.tensor.name][part.index]
        parts.append((whole.T if part.transposed else whole)[part.rows])
    return np.concatenate(parts)


def read(
    formula: Callable[[dict[str, Tensor]], list[Any]],
    inputs: Mapping[str, Shape],
    weights: Mapping[str, NDArray[np.float32]],
    *,
    is_f32: bool,
) -> Stages:
    """`inputs` has the shape of one token's row of each. It raises `Unreadable` if no ops stand for the formula."""
    sizes = [size for shape in (*inputs.values(), *(each.shape for each in weights.values())) for size in shape]
    primes = (each for each in itertools.count(MIN_TOKENS) if all(each % divisor for divisor in range(2, each)))
    # A formula often cuts or extends an axis by one.
    tokens = next(prime for prime in primes if all((size + more) % prime for size in sizes for more in (0, 1)))
    graph = Builder({}, PATTERNS if is_f32 else _PATTERNS_IN_16_BITS)
    tracer, random = Tracer(Labels(graph, tokens)), torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {
        name: Weight.of(_Given(name, values.shape, numbers=values)) for name, values in weights.items()
    }
    sources = []
    for name, shape in inputs.items():
        tensors[name] = torch.rand(tokens, *shape, generator=random)
        # Like a gap, an input is a tensor that the graph does not compute.
        sources.append(graph.add("gap", [], math.prod(shape)))
        tracer.labels.define(tensors[name], sources[-1], TokenAxis(1, tokens))
    with sdpa_kernel(SDPBackend.MATH), tracer:
        results = formula(tensors)
    if tracer.branching:
        raise Unreadable("a branch on the values of a tensor")
    if not all(isinstance(y, Tensor) and y.is_floating_point() and y.shape[:1] == (tokens,) for y in results):
        raise Unreadable("a result that is no tensor of floats with the tokens as its first axis")
    joined = graph.join(*(tracer.labels.read(tracer.labels.of(y).reshape(tokens, -1))[1][0] for y in results))
    lower(graph, [joined])
    return _stages(sources, joined, [tuple(y.shape[1:]) for y in results], weights)


def _stages(
    sources: list[Node], result: Node, outputs: list[Shape], weights: Mapping[str, NDArray[np.float32]]
) -> Stages:
    if result.problem:
        raise Unreadable(result.problem)
    nodes = [node for node in _in_order(result) if node not in sources]
    copy = Node(-1, "select", (result,), result.width, {"columns": np.arange(result.width)}, "", None, False, False)
    places = {node: place for place, node in enumerate([*sources, *nodes])}
    stages = Stages(outputs, {"widths": ",".join(str(node.width) for node in sources)})
    stages.settings["ops"] = ",".join(node.op for node in (*nodes, copy))
    for index, node in enumerate([*nodes, copy]):
        prefix = f"stage.{index}"
        stages.settings[f"{prefix}.inputs"] = ",".join(str(places[each]) for each in node.inputs)
        for key, value in node.fields.items():
            stages.put(f"{prefix}.{key}", writing.steps(value) if key == "formula" else value, weights)
        if node.op == "conv":
            stages.tensors[f"{prefix}.weight"] = stages.tensors[f"{prefix}.weight"].reshape(-1, node.width)
    return stages


def _in_order(result: Node) -> list[Node]:
    """Lowering gives some nodes inputs that were made after them, so their ids are no order."""
    sorter = graphlib.TopologicalSorter({node: node.inputs for node in ancestors([result])})
    return list(sorter.static_order())
