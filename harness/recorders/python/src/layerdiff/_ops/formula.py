"""A kernel for an op that a plain torch function defines: its operands, and the graph that the program judges it by."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from layerdiff._ops.function import Declined, Function, Misbehaved, constant
from layerdiff._ops.memory import TYPES, Tensor, Torch, View, rounded
from layerdiff._ops.operands import Step
from layerdiff._ops.session import Message, Session
from layerdiff.graph.errors import CaptureError, Unreadable
from layerdiff.graph.formula import Stages, read

TOKENS = "tokens"
REMEDY = "write it in arithmetic, sums and products within each token"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operands:
    """The tensors of one case. The shapes are those of one token's row."""

    inputs: dict[str, Shape]
    weights: dict[str, Tensor]
    outputs: list[Shape]
    #: The named sizes, which the kernel may take too.
    sizes: dict[str, int]

    def output_views(self, rows: View) -> list[View]:
        """Several results lie side by side in each row."""
        starts = np.cumsum([0, *map(math.prod, self.outputs)]).tolist()
        pairs = zip(starts, self.outputs, strict=False)
        return [replace(rows, offset=rows.offset + start).split(*shape) for start, shape in pairs]


class _Kernel:
    def __init__(self, function: Function, operands: Operands) -> None:
        self._function, self._operands = function, operands
        self._weights = {name: function.framework.buffer(each) for name, each in operands.weights.items()}

    def run(self, step: Step) -> None:
        operands = self._operands
        inputs = zip(operands.inputs.items(), step.inputs, strict=True)
        arguments: dict[str, Callable[[], Any]] = {
            **{name: constant(size) for name, size in {**operands.sizes, TOKENS: len(step.tokens)}.items()},
            **{name: rows.split(*shape).read for (name, shape), rows in inputs},
            **{name: weight.whole().read for name, weight in self._weights.items()},
        }
        self._function.fill(operands.output_views(step.output), arguments, self._weights)


class _Formula:
    """The formula as a kernel that computes in f32 on the CPU, and rounds once."""

    def __init__(self, formula: Function, operands: Operands, function: Function) -> None:
        self._formula, self._operands, self._framework = formula, operands, function.framework

    def run(self, step: Step) -> None:
        inputs = zip(self._operands.inputs.items(), step.inputs, strict=True)
        tensors = {name: _floats(rows.split(*shape)) for (name, shape), rows in inputs}
        tensors |= {name: torch.from_numpy(each.floats()) for name, each in self._operands.weights.items()}
        try:
            results = _called(self._formula, tensors)
        except Misbehaved as raised:
            raise Declined(f"sizes at which the formula raises {raised.args[1].partition(':')[0]}") from raised
        for result, view in zip(results, self._operands.output_views(step.output), strict=True):
            if result.shape != view.shape:
                raise CaptureError(f"the shape of {self._formula.name}'s rows depends on the number of tokens")
            array = self._framework.array(result.float().numpy())
            view.write(self._framework.cast(array, TYPES[view.buffer.dtype][0]))


def _floats(view: View) -> torch.Tensor:
    contents = view.buffer.contents()
    assert contents is not None
    return torch.from_numpy(contents.floats()).as_strided(view.shape, view.strides, view.offset).contiguous()


def _called(formula: Function, tensors: Mapping[str, torch.Tensor]) -> list[Any]:
    result = formula.call({name: constant(each) for name, each in tensors.items()})
    return list(result) if isinstance(result, tuple | list) else [result]


class FormulaSession(Session):
    def __init__(self, formula: Callable[..., Any], function: Function, shapes: Mapping[str, str]) -> None:
        super().__init__(function)
        self._formula = Function(formula, Torch("cpu"))
        self._axes = {name: _axes(name, text) for name, text in shapes.items()}
        factors = (factor for axes in self._axes.values() for axis in axes for factor in axis)
        self.size_names = [*dict.fromkeys(each for each in factors if each != TOKENS and not each.isdecimal())]
        self._has_read = False
        if not any(axes[:1] == [[TOKENS]] for axes in self._axes.values()):
            raise ValueError(f"no shape starts with the axis {TOKENS}, so the formula would have no input")
        for each, may_take in ((self._formula, ()), (function, ("out", TOKENS, *self.size_names))):
            if missing := shapes.keys() - each.takes:
                raise TypeError(f"{each.name} must take `{min(missing)}`, as parameters are given by their names")
            if unknown := each.needs - {*shapes, *may_take}:
                raise TypeError(f"{each.name} takes `{min(unknown)}`, which has no shape; give it one, or a default")

    def prepare(self, request: Message) -> Message:
        body = request.body
        sizes = dict(zip(self.size_names, body["sizes"], strict=True))
        inputs, weights, random = {}, {}, np.random.default_rng(body["seed"])
        for name, axes in self._axes.items():
            own = [axis for axis in axes if axis != [TOKENS]]
            shape = tuple(math.prod(sizes.get(factor) or int(factor) for factor in axis) for axis in own)
            if own != axes:
                inputs[name] = shape
            else:
                # A product with a matrix stays about as large as its input.
                size = 2 / math.sqrt(max(shape) if shape[1:] else 1)
                weights[name] = rounded(random.uniform(-size, size, shape), body["type"])
        stages = self._read(inputs, weights, body["type"])
        operands = Operands(inputs, weights, stages.outputs, sizes)
        self.kernels[body["kernel"]] = _Kernel(self.function, operands)
        self.kernels[body["formula"]] = _Formula(self._formula, operands, self.function)
        tensors = {
            key: Tensor("U32" if each.dtype == np.uint32 else "F32", each) for key, each in stages.tensors.items()
        }
        return Message(settings=stages.settings, tensors=tensors)

    def _read(self, inputs: dict[str, Shape], weights: dict[str, Tensor], dtype: str) -> Stages:
        """The first case has ordinary sizes. A formula that fails only at others, such as 1, has those declined."""
        values = {name: each.floats() for name, each in weights.items()}
        try:
            stages = read(lambda tensors: _called(self._formula, tensors), inputs, values, is_f32=dtype == "F32")
        except (Misbehaved, Unreadable) as problem:
            if self._has_read:
                raise Declined("sizes at which no graph can be read from the formula") from problem
            name = self._formula.name
            if isinstance(problem, Misbehaved):
                raise CaptureError(
                    f"{name} raised {problem.args[1]}, on f32 tensors of its shapes"
                ) from problem.__cause__
            raise CaptureError(f"no graph can be read from {name}, as it has {problem}; {REMEDY}") from None
        self._has_read = True
        return stages


def _axes(name: str, text: str) -> list[list[str]]:
    """The factors of each axis. An empty text is a tensor of one number."""
    axes = [[factor.strip() for factor in axis.split("*")] for axis in text.split(",")] if text.strip() else []
    factors = [factor for axis in (axes[1:] if axes[:1] == [[TOKENS]] else axes) for factor in axis]
    if TOKENS in factors or not all(re.fullmatch(r"[A-Za-z_]\w*|[1-9]\d*", factor) for factor in factors):
        example = f'"{TOKENS}, heads, 2 * dim"'
        raise ValueError(
            f"{text!r} is no shape for {name}; write axes as in {example}, with {TOKENS} only at the start"
        )
    return axes
