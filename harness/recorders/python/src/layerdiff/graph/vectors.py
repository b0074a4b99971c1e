"""Small tensors that are the same for every token: numbers, stored tensors, and formulas of those."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from layerdiff.graph.weights import Indices, StoredTensor

UNARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("neg", "abs", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1")},
    **{name: getattr(torch, name) for name in ("log", "log1p", "tanh", "sin", "cos", "erf", "relu", "floor", "sign")},
    "sigmoid": torch.sigmoid,
    "softplus": torch.nn.functional.softplus,
}
BINARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow", "greater", "greater_equal")},
    "min": torch.minimum,
    "max": torch.maximum,
    "equal": torch.eq,
}
#: The element-wise functions of a graph file, by their names there.
FUNCTIONS = UNARY | BINARY


def apply(function: str, *operands: Tensor) -> Tensor:
    return FUNCTIONS[function](*operands).double()


@dataclass(frozen=True, eq=False)
class Numbers:
    """Values that come from the config or the code, and not from the checkpoint."""

    numbers: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.numbers)


@dataclass(frozen=True, eq=False)
class Whole:
    """A stored tensor, flattened."""

    tensor: StoredTensor

    def __len__(self) -> int:
        return int(np.prod(self.tensor.shape))


@dataclass(frozen=True, eq=False)
class Taken:
    """The values at these indices of another vector."""

    indices: Indices
    of: "Vector"

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(frozen=True, eq=False)
class Formula:
    """An element-wise function of vectors, or with `join` as its function those vectors one after the other."""

    function: str
    of: tuple["Vector", ...]

    def __len__(self) -> int:
        return sum(map(len, self.of)) if self.function == "join" else len(self.of[0])


Vector = Numbers | Whole | Taken | Formula


def numbers(values: ArrayLike) -> Numbers:
    return Numbers(np.asarray(values, np.float64).ravel())


def filled(value: float, length: int) -> Numbers:
    return Numbers(np.broadcast_to(np.float64(value), length))


def scalar(vector: Vector) -> float | None:
    """The one number that it holds throughout, if it does."""
    if isinstance(vector, Numbers) and (vector.numbers == vector.numbers[0]).all():
        return float(vector.numbers[0])
    return None


def take(vector: Vector, indices: Indices) -> Vector:
    if isinstance(vector, Numbers):
        return Numbers(vector.numbers[indices])
    if isinstance(vector, Taken):
        return take(vector.of, vector.indices[indices])
    return vector if np.array_equal(indices, np.arange(len(vector))) else Taken(indices, vector)


def formula(function: str, *operands: Vector) -> Vector:
    vector = Formula(function, operands)
    if function == "neg" and isinstance(inner := operands[0], Formula) and inner.function == "neg":
        return inner.of[0]
    return numbers(values(vector)) if all(isinstance(each, Numbers) for each in operands) else vector


def period(vector: Vector, length: int) -> Vector | None:
    """Its first `length` values, if it only repeats those."""
    if len(vector) == length:
        return vector
    keys = vector.numbers if isinstance(vector, Numbers) else vector.indices if isinstance(vector, Taken) else None
    is_repeated = keys is not None and len(keys) % length == 0 and (keys.reshape(-1, length) == keys[:length]).all()
    return take(vector, np.arange(length)) if is_repeated else None


def values(vector: Vector) -> Tensor:
    """Its values, with stand-ins for the stored tensors."""
    match vector:
        case Numbers():
            return torch.tensor(vector.numbers)
        case Whole():
            return vector.tensor.values(np.arange(len(vector))).double()
        case Taken():
            return values(vector.of)[vector.indices]
        case Formula():
            operands = [values(each) for each in vector.of]
            return torch.cat(operands) if vector.function == "join" else apply(vector.function, *operands)


def tensors(vector: Vector) -> Iterator[StoredTensor]:
    """The stored tensors that it reads."""
    match vector:
        case Whole():
            yield vector.tensor
        case Taken():
            yield from tensors(vector.of)
        case Formula():
            for each in vector.of:
                yield from tensors(each)
