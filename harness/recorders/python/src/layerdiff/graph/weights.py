"""Weights that have a shape and no values, and that know where each of their elements lies in the checkpoint.

A model of any size can run on them. Where values are needed they get random stand-ins. That of a matrix has a low
rank, so a product with it is cheap, and nothing of its size is ever made.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerdiff.graph.errors import Unreadable

Indices = NDArray[np.int64]

#: The rank of a matrix's stand-in.
RANK = 32
#: A weight that the model does not multiply by, or look rows up in, may have this many values.
MAX_VECTOR = 1 << 22
#: The rows of the table that all stand-ins are taken from. It is a prime, so that no size of a model is in step with it.
RANDOM_ROWS = 262_139
COPIES = ("clone", "_to_copy", "_unsafe_view")
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    #: The operators that have changed it in place. Its stand-in stays as it was.
    changes: list[str] = field(default_factory=list, compare=False)

    def values(self, places: Indices) -> Tensor:
        """The stand-ins of the elements at these places in row-major order."""
        if len(self.shape) < 2:
            # These are positive and not small, as the weights of norms and the rates of scans must be.
            return 0.75 + 0.5 * _factor(self.name, places)[:, 0].tanh()
        rows, columns = np.divmod(places, self.shape[-1])
        return (self.row_factor(rows) * self.column_factor(columns)).sum(1) * self.scale

    @property
    def scale(self) -> float:
        """Keeps the stand-in's products as large as their inputs."""
        return 1 / math.sqrt(RANK * self.shape[-1])

    def row_factor(self, rows: Indices) -> Tensor:
        """The rows of a stack are counted through all of its matrices."""
        return _factor(self.name, rows)

    def column_factor(self, columns: Indices) -> Tensor:
        return _factor(f"{self.name}:columns", columns)


@cache
def _random_rows() -> Tensor:
    return torch.randn(RANDOM_ROWS, RANK, generator=torch.Generator().manual_seed(0))


def _factor(key: str, indices: Indices) -> Tensor:
    """A row of `RANK` random numbers for each index, which is the same whenever it is asked for with this `key`."""
    table = _random_rows()
    rows = indices + zlib.crc32(key.encode()) % len(table)
    first = int(rows[0]) % len(table)
    is_slice = first + len(rows) <= len(table) and (np.diff(rows) == 1).all()
    return table[first : first + len(rows)] if is_slice else table[torch.from_numpy(rows % len(table))]


@dataclass(frozen=True, eq=False)
class Part:
    """Some outputs of one stored matrix."""

    tensor: StoredTensor
    #: Which matrix of a stack it is.
    index: int | None
    #: Whether the tensor has a column for each output, and not a row.
    transposed: bool
    rows: Indices

    @property
    def inputs(self) -> int:
        return self.tensor.shape[-2 if self.transposed else -1]

    @property
    def is_whole(self) -> bool:
        """Whether it has all outputs of the stored matrix, in their order."""
        return np.array_equal(self.rows, np.arange(self.tensor.shape[-1 if self.transposed else -2]))

    def factors(self) -> tuple[Tensor, Tensor]:
        """The stand-in is the first times the transpose of the second, times the tensor's scale."""
        rows, columns = self.tensor.shape[-2:]
        first = (self.index or 0) * rows
        if self.transposed:
            return self.tensor.column_factor(self.rows), self.tensor.row_factor(first + np.arange(rows))
        return self.tensor.row_factor(first + self.rows), self.tensor.column_factor(np.arange(columns))

    def is_like(self, other: "Part") -> bool:
        mine, theirs = ((part.tensor, part.index, part.transposed) for part in (self, other))
        return mine == theirs and np.array_equal(self.rows, other.rows)


@dataclass(frozen=True, eq=False)
class Matrix:
    """An `[outputs, inputs]` matrix, whose parts lie one below the other."""

    parts: tuple[Part, ...]

    @property
    def outputs(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    def take(self, rows: Indices) -> "Matrix":
        """The matrix of these outputs."""
        owners = np.repeat(np.arange(len(self.parts)), [len(part.rows) for part in self.parts])[rows]
        places = np.concatenate([part.rows for part in self.parts])[rows]
        return Matrix(tuple(replace(self.parts[owners[run[0]]], rows=places[run]) for run in _runs(owners)))

    def product(self, x: Tensor) -> Tensor:
        """`x` times the transpose of the stand-in."""
        factors = ((*part.factors(), part.tensor.scale) for part in self.parts)
        products = [x.float() @ inputs * scale @ outputs.T for outputs, inputs, scale in factors]
        return torch.cat(products, -1).to(x.dtype)

    def lookup(self, ids: Tensor) -> Tensor:
        """The stand-in's row for each id."""
        factors = ((*part.factors(), part.tensor.scale) for part in self.take(ids.flatten().long().numpy()).parts)
        return torch.cat([outputs * scale @ inputs.T for outputs, inputs, scale in factors]).reshape(*ids.shape, -1)


@dataclass(frozen=True, eq=False)
class Experts:
    """Matrices of one shape. If there is one where several are counted, it is a template for all of them."""

    count: int
    matrices: tuple[Matrix, ...]

    def __getitem__(self, expert: int) -> Matrix:
        if len(self.matrices) == self.count:
            return self.matrices[expert]

        def filled(part: Part) -> Part:
            if "{}" in part.tensor.name:
                return replace(part, tensor=replace(part.tensor, name=part.tensor.name.replace("{}", str(expert))))
            return replace(part, index=expert)

        return Matrix(tuple(map(filled, self.matrices[0].parts)))

    def take(self, rows: Indices) -> "Experts":
        return Experts(self.count, tuple(matrix.take(rows) for matrix in self.matrices))


def _runs(keys: Indices) -> list[Indices]:
    """The places of each run of equal keys."""
    return np.split(np.arange(len(keys)), np.flatnonzero(np.diff(keys)) + 1)


class Joined(NamedTuple):
    """The memory of a copy of some weights, which are joined along an axis and laid out in row-major order."""

    parts: tuple["Weight", ...]
    axis: int
    shape: tuple[int, ...]
    #: Where each part starts along the axis, and where the last one ends.
    starts: Indices


class Weight(Tensor):
    """A view of stored tensors. torch takes it for a tensor on the CPU."""

    memory: StoredTensor | Joined
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, memory: StoredTensor | Joined, like: Tensor, dtype: torch.dtype | None = None) -> "Weight":  # noqa: PYI034
        weight: Weight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype or like.dtype, device=torch.device("cpu")
        )
        weight.memory = memory
        return weight

    @classmethod
    def of(cls, memory: StoredTensor | Joined, dtype: torch.dtype = torch.float32) -> "Weight":
        return cls(memory, torch.empty(memory.shape, dtype=dtype, device="meta"))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Weight({tuple(self.shape)})"

    def locate(self, elements: Indices) -> Iterator[tuple[StoredTensor, Indices, Indices]]:
        """Where the elements with these row-major indices are stored.

        For each tensor that holds some, it gives their places among `elements` and in that tensor.
        """
        places = np.full(len(elements), self.storage_offset())
        for index, stride in zip(np.unravel_index(elements, self.shape or (1,)), self.stride(), strict=False):
            places += index * stride
        if isinstance(self.memory, StoredTensor):
            yield self.memory, np.arange(len(elements)), places
            return
        parts, axis, shape, starts = self.memory
        axes = list(np.unravel_index(places, shape))
        owners = np.searchsorted(starts, axes[axis], side="right") - 1
        for owner in np.flatnonzero(np.bincount(owners)):
            which = np.flatnonzero(owners == owner)
            inside = [index[which] - (starts[owner] if at == axis else 0) for at, index in enumerate(axes)]
            own_shape = (*shape[:axis], starts[owner + 1] - starts[owner], *shape[axis + 1 :])
            for tensor, among, stored in parts[owner].locate(np.ravel_multi_index(inside, own_shape)):
                yield tensor, which[among], stored

    def tensors(self) -> Iterator[StoredTensor]:
        """The stored tensors that it is made from."""
        if isinstance(self.memory, StoredTensor):
            yield self.memory
        else:
            for part in self.memory.parts:
                yield from part.tensors()

    def values(self) -> Tensor:
        """Its stand-in, as a plain tensor."""
        if self.numel() > MAX_VECTOR:
            raise Unreadable("arithmetic on a whole weight matrix")
        if not self.is_floating_point():
            return torch.zeros(self.shape, dtype=self.dtype)
        values = torch.empty(self.numel())
        for tensor, which, places in self.locate(np.arange(self.numel())):
            values[which] = tensor.values(places)
        return values.reshape(self.shape).to(self.dtype)

    def matrix(self) -> Matrix | None:
        """For a weight of shape `[outputs, inputs]`, if each output is a whole row or column of a stored matrix."""
        outputs, inputs = self.shape
        # It looks up where each output starts and ends, and all elements of one output in each tensor.
        starts = np.arange(outputs) * inputs
        ends = {(tensor, len(which)): places for tensor, which, places in self.locate(starts + inputs - 1)}
        parts, order = [], []
        for tensor, which, places in self.locate(starts):
            if len(tensor.shape) not in (2, 3):
                return None
            rows, columns = tensor.shape[-2:]
            _, _, row = next(self.locate(starts[which[0]] + np.arange(inputs)))
            index, inside = np.divmod(places, rows * columns)
            transposed = not (inputs == columns and (np.diff(row) == 1).all())
            step, length = (columns, rows) if transposed else (1, columns)
            is_whole = inputs == length == len(row) and (np.diff(row) == step).all()
            last = ends.get((tensor, len(which)), places[:0])
            if not is_whole or not np.array_equal(last, places + step * (inputs - 1)) or index.min() != index.max():
                return None
            stacked = int(index[0]) if len(tensor.shape) == 3 else None
            parts.append(Part(tensor, stacked, transposed, inside if transposed else inside // columns))
            order.append(which)
        return Matrix(tuple(parts)).take(np.argsort(np.concatenate(order)))

    def experts(self) -> Experts | None:
        """For a weight of shape `[experts, outputs, inputs]`."""
        count = len(self)
        samples = {expert: self._expert(expert) for expert in (0, min(1, count - 1), count // 2, count - 1)}
        first, second = samples[0], samples[min(1, count - 1)]
        if first is None or second is None:
            return None
        template = Experts(count, (Matrix(tuple(map(_template, first.parts, second.parts))),))
        if count > 1 and all(sample and _are_alike(template[expert], sample) for expert, sample in samples.items()):
            return template
        matrices = tuple(filter(None, map(self._expert, range(count))))
        return Experts(count, matrices) if len(matrices) == count else None

    def _expert(self, expert: int) -> Matrix | None:
        return as_weight(self[expert]).matrix()

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if is_rearrangement(function, args):
            return _rearranged(name, function, args, kwargs)
        if is_change(name, args):
            if not (name in ("mul_", "div_") and args[1] == 1):
                for tensor in args[0].tensors():
                    tensor.changes.append(name)
            return args[0]
        if name.endswith("_like") or name.startswith("new_"):
            return function(torch.empty((), dtype=args[0].dtype).expand(args[0].shape), *args[1:], **kwargs)
        result = _product(name, *args) if name in PRODUCTS and not kwargs else None
        if name == "embedding" and isinstance(args[0], Weight) and (table := args[0].matrix()):
            result = table.lookup(args[1])
        if result is None:
            args, kwargs = tree_map_only(Weight, Weight.values, (args, kwargs))
            return function(*args, **kwargs)
        return result


def as_weight(view: Tensor) -> Weight:
    """Tells the type checker that a view of a weight is a weight."""
    assert isinstance(view, Weight)
    return view


def _template(first: Part, second: Part) -> Part:
    """From the parts of the first two experts. Its name has `{}` where theirs differ."""
    words = zip(first.tensor.name.split("."), second.tensor.name.split("."), strict=False)
    name = ".".join(word if word == other else "{}" for word, other in words)
    return replace(first, tensor=replace(first.tensor, name=name), index=None)


def _are_alike(a: Matrix, b: Matrix) -> bool:
    return len(a.parts) == len(b.parts) and all(map(Part.is_like, a.parts, b.parts))


def is_rearrangement(function: Any, args: Any) -> bool:
    """Whether a call takes only weights, and gives a view or a copy of them."""
    is_move = function.is_view or function.overloadpacket.__name__ in (*COPIES, "cat", "stack", "unsafe_split")
    return is_move and all(isinstance(x, Weight) for x in (args[0] if isinstance(args[0], list) else args[:1]))


def is_change(name: str, args: Any) -> bool:
    """Whether a call of the operator `name` overwrites a weight."""
    return name.endswith("_") and isinstance(args[0], Weight)


def _rearranged(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    if name in ("cat", "stack"):
        axis = args[1] if args[1:] else 0
        return _joined(args[0], axis, is_new_axis=name == "stack")
    weight = args[0]
    if name in ("clone", "_to_copy"):
        dtype = kwargs.get("dtype") or weight.dtype
        if not weight.is_contiguous():
            return _joined([weight], 0, dtype)
        return Weight(weight.memory, weight, dtype)
    if name in ("alias", "detach"):
        return Weight(weight.memory, weight)
    # torch works out the view's strides on a tensor that has no memory.
    memory = torch.empty(weight.memory.shape, dtype=weight.dtype, device="meta")
    views = function(memory.as_strided(weight.shape, weight.stride(), weight.storage_offset()), *args[1:], **kwargs)
    return tree_map_only(Tensor, lambda view: Weight(weight.memory, view), views)


def _joined(
    parts: Sequence[Weight], axis: int, dtype: torch.dtype | None = None, *, is_new_axis: bool = False
) -> Weight:
    shape, axis = list(parts[0].shape), axis % (parts[0].ndim + is_new_axis)
    starts = np.cumsum([0, *(1 if is_new_axis else part.shape[axis] for part in parts)])
    if is_new_axis:
        shape.insert(axis, 1)
    shape[axis] = int(starts[-1])
    return Weight.of(Joined(tuple(parts), axis, tuple(shape), starts), dtype or parts[0].dtype)


def _product(name: str, *args: Tensor) -> Tensor | None:
    """The product of activations with a stand-in, if the weight is made of whole stored matrices."""
    *bias, a, b = args
    if isinstance(a, Weight) == isinstance(b, Weight):
        return None
    x, weight = (b.mT, a) if isinstance(a, Weight) else (a, b.mT)
    pairs = list(zip(x, weight, strict=True)) if "bmm" in name else [(x, weight)]
    products = [matrix.product(rows) for rows, each in pairs if (matrix := as_weight(each).matrix())]
    if len(products) < len(pairs):
        return None
    product = torch.stack(products) if "bmm" in name else products[0]
    product = product.mT.contiguous() if isinstance(a, Weight) else product
    return product + bias[0] if bias else product
