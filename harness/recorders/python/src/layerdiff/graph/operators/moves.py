"""Operators that only move data. They run a second time, on the labels."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerdiff.graph.calls import Call, reads
from layerdiff.graph.labels import of_numbers


def moved(call: Call, *data: int) -> Any:
    """The arguments at the places `data` are moved. All others are taken as they are."""
    args = list(call.args)
    for at in data:
        if isinstance(args[at], int | float):
            args[at] = int(of_numbers(torch.tensor(args[at])))
        else:
            args[at] = tree_map_only(Tensor, call.labels.of, args[at])
    is_in_place = call.function.overloadpacket.__name__.endswith("_")
    args[0] = args[0].clone() if is_in_place else args[0]
    labels = call.function(*args, **call.kwargs)
    if is_in_place:
        # The rest of its memory gets the labels of its numbers while those are still there.
        call.labels.writable(call.args[0])
    call.labels.assign(call.run(), labels)
    return call.run()


@reads("cat", "stack", "repeat", "flip", "roll", "tril", "triu")
def first_is_data(call: Call) -> Any:
    return moved(call, 0)


@reads("copy", "slice_scatter", "select_scatter", "fill")
def two_are_data(call: Call) -> Any:
    return moved(call, 0, 1)


@reads("constant_pad_nd")
def padded(call: Call) -> Any:
    return moved(call, 0, *range(2, len(call.args)))


@reads("zero")
def zeroed(call: Call) -> Any:
    call.labels.assign(call.args[0], torch.tensor(0))
    return call.run()


@reads("clone", "_to_copy")
def copied(call: Call) -> Any:
    x, result = call.args[0], call.run()
    if x.is_complex():
        call.labels.assign(torch.view_as_real(result), call.labels.of(torch.view_as_real(x)))
    elif x.is_floating_point() and result.dtype == torch.bool:
        return call.traced(torch.ne, x, 0)
    elif x.is_floating_point() and not result.is_floating_point():
        whole = call.traced(lambda: x.sign() * x.abs().floor())
        call.labels.assign(result, call.labels.of(whole))
    else:
        call.labels.assign(result, call.labels.of(x))
    return result
