"""Finds the lengths from which a model may do something else than a short run shows. The graph ends at the first."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from layerdiff.graph.calls import Call
from layerdiff.graph.nodes import Node, ancestors

#: From the number that one of these operators takes on, its result may look different.
COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne", "clamp", "clamp_min", "clamp_max", "minimum", "maximum")
DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
#: These move the place at which a later comparison changes, as in `query - key - window < 0`.
SHIFTS = ("add", "sub", "rsub")
#: A larger number stands for infinity.
MAX_LENGTH = 1 << 32


def thresholds(call: Call, sources: list[Node]) -> frozenset[int]:
    """The numbers that a call on positions holds them against, itself or through the `sources` of its arguments."""
    formulas = (node["formula"] for node in ancestors(sources) if node.op == "position")
    steps = (step for formula in formulas for step in formula)
    numbers = [number for function, *operand in steps if function not in ("mul", "pow") for number in operand]
    if call.name in COMPARISONS + DIVISIONS or (call.name in SHIFTS and not call.run().is_floating_point()):
        numbers += filter(None, map(call.number, call.args))
    return frozenset(int(abs(each)) for each in numbers if abs(each) < MAX_LENGTH)


def far_diagonal(call: Call) -> list[int]:
    """A window may be cut from a mask along a diagonal, which a short run's mask is too small to have."""
    is_cut = call.name in ("tril", "triu") and call.args[0].shape[-1] == call.labels.tokens
    return [abs(call.argument(1, "diagonal", 0))] if is_cut else []


def first_change(call: Call, tensor: Tensor) -> list[int]:
    """If `tensor` is the start of a table of numbers with a row for each position, the first row unlike row 0."""
    axes = [] if call.labels.has(tensor) or call.marks.of(tensor) else call.labels.token_axes(tensor.shape)
    if len(axes) != 1 or not (step := tensor.stride(axes[0])):
        return []
    first = tensor.select(axes[0], 0)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(first.shape, first.stride(), strict=True))
    after_first = tensor.untyped_storage().nbytes() // tensor.element_size() - int(first.storage_offset()) - extent
    table = tensor.as_strided((1 + after_first // step, *first.shape), (step, *first.stride()))
    differs = (table != first).reshape(len(table), -1).any(1)
    return differs.nonzero()[:1].flatten().tolist()


@contextmanager
def compared_settings(model: torch.nn.Module, tokens: int, limits: set[int]) -> Iterator[None]:
    """Adds each of the model's settings to `limits` if it is larger than the number of tokens and is compared with it."""

    def noting(compare: Callable[[int, Any], bool]) -> Callable[[int, Any], bool]:
        def method(setting: int, other: Any) -> bool:
            if type(other) is int and other == tokens:
                limits.add(int(setting))
            return compare(int(setting), other)

        return method

    # For the time of the run, each large setting is an integer of this class, which notes its comparisons.
    methods = {f"__{name}__": noting(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")}
    setting = type("Setting", (int,), methods)
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    with ExitStack() as undo:
        for holder in (*model.modules(), *configs.values()):
            large = {
                key: setting(value) for key, value in vars(holder).items() if type(value) is int and value > tokens
            }
            undo.callback(vars(holder).update, {key: int(value) for key, value in large.items()})
            vars(holder).update(large)
        yield
