"""The suite's buffers as memory of torch or MLX, in their own type and with a margin on both sides."""

import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layerdiff._arrays import stored

#: The suite's own guards are about a row long. A kernel that overshoots by a whole block lands in these bytes, and not
#: in the memory of the test.
MARGIN = 1 << 16
#: Every float type reads these bits as NaN.
FILLER = 0xFF
#: For each type of a message, its name in the frameworks and the NumPy type that holds its bits.
TYPES = {
    "F64": ("float64", "<f8"),
    "F32": ("float32", "<f4"),
    "F16": ("float16", "<f2"),
    "BF16": ("bfloat16", "<u2"),
    "U32": ("uint32", "<u4"),
    "I8": ("int8", "i1"),
    "U8": ("uint8", "u1"),
}


class Tensor(NamedTuple):
    """A tensor of a message. For bf16, `values` holds the bits."""

    dtype: str
    values: NDArray[Any]

    def floats(self) -> NDArray[np.float32]:
        if self.dtype == "BF16":
            return np.asarray(self.values.astype(np.uint32) << 16).view(np.float32)
        return self.values.astype(np.float32)


def rounded(values: ArrayLike, dtype: str) -> Tensor:
    """Finite `values`, each as the nearest number of a float type."""
    if dtype != "BF16":
        return Tensor(dtype, np.asarray(values, TYPES[dtype][1]))
    bits = np.asarray(values, np.float32).view(np.uint32)
    return Tensor(dtype, np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16))


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """Where a tensor lies in a buffer, counted in values."""

    buffer: "Buffer"
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def split(self, *row: int) -> "View":
        """This view of `[tokens, width]`, with each row in the shape `row`."""
        return View(self.buffer, self.offset, (self.shape[0], *row), (self.strides[0], *dense_strides(row)))

    def read(self) -> Any:
        return self.buffer.read(self)

    def write(self, array: Any) -> None:
        self.buffer.write(self, array)


class Buffer(ABC):
    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.shape = tensor.dtype, tensor.values.shape
        self._first = MARGIN // tensor.values.itemsize
        self._initial = np.full(tensor.values.nbytes + 2 * MARGIN, FILLER, np.uint8)
        self._initial[MARGIN:-MARGIN] = tensor.values.ravel().view(np.uint8)

    def whole(self) -> View:
        return View(self, 0, self.shape, dense_strides(self.shape))

    def contents(self) -> Tensor | None:
        """Its values now, unless something has written to its margins."""
        data = self._bytes()
        if min(data[:MARGIN].min(), data[-MARGIN:].min()) != FILLER:
            return None
        return Tensor(self.dtype, data[MARGIN:-MARGIN].view(TYPES[self.dtype][1]))

    def is_unchanged(self) -> bool:
        return np.array_equal(self._bytes(), self._initial)

    @abstractmethod
    def read(self, view: View) -> Any: ...

    @abstractmethod
    def write(self, view: View, array: Any) -> None: ...

    @abstractmethod
    def _bytes(self) -> NDArray[np.uint8]: ...


class Framework(ABC):
    #: What the report calls the framework and its device.
    device: str
    is_gpu: bool
    #: Whether a function can write to an array that it is given.
    has_out: bool

    @abstractmethod
    def buffer(self, tensor: Tensor) -> Buffer: ...

    @abstractmethod
    def array(self, values: NDArray[Any]) -> Any: ...

    @abstractmethod
    def cast(self, array: Any, name: str) -> Any: ...

    @abstractmethod
    def is_array(self, value: object) -> bool: ...

    @abstractmethod
    def call(self, function: Callable[[], Any]) -> Any:
        """Also waits for the result, so that an error of the device shows as one of the function."""


class Torch(Framework):
    has_out = True

    def __init__(self, device: str | None) -> None:
        self.torch = importlib.import_module("torch")
        self.place = self.torch.empty(0, device=device or "cpu").device
        self.device = f"torch on {self.place}"
        # Triton's interpreter copies its operands to the host.
        self.is_gpu = self.place.type != "cpu" and os.environ.get("TRITON_INTERPRET", "0") == "0"

    def buffer(self, tensor: Tensor) -> Buffer:
        return _TorchBuffer(tensor, self)

    def array(self, values: NDArray[Any]) -> Any:
        # NumPy makes the copy. torch would wake its threads for it, and they spin while the program judges.
        array = self.torch.empty_like(self.torch.from_numpy(values))
        array.numpy()[...] = values
        return array.to(self.place)

    def cast(self, array: Any, name: str) -> Any:
        return array.to(getattr(self.torch, name))

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.torch.Tensor)

    def call(self, function: Callable[[], Any]) -> Any:
        with self.torch.no_grad():
            result = function()
        if self.place.type != "cpu":
            self.torch.accelerator.synchronize(self.place)
        return result


class _TorchBuffer(Buffer):
    def __init__(self, tensor: Tensor, framework: Torch) -> None:
        super().__init__(tensor)
        self._memory = framework.array(self._initial)
        # torch has few operators for unsigned words, and its libraries pack codes into signed ones.
        name = "int32" if self.dtype == "U32" else TYPES[self.dtype][0]
        self._values = self._memory.view(getattr(framework.torch, name))

    def read(self, view: View) -> Any:
        return self._values.as_strided(view.shape, view.strides, self._first + view.offset)

    def write(self, view: View, array: Any) -> None:
        self.read(view).copy_(array.detach().reshape(view.shape))

    def _bytes(self) -> NDArray[np.uint8]:
        return self._memory.cpu().numpy()


class Mlx(Framework):
    has_out = False

    def __init__(self, device: str | None) -> None:
        self.mx = importlib.import_module("mlx.core")
        if device not in (None, "cpu", "gpu"):
            raise ValueError(f'MLX has no device {device!r}; use "cpu" or "gpu"')
        self._place = self.mx.default_device() if device is None else self.mx.Device(getattr(self.mx, device))
        self.is_gpu = self._place.type == self.mx.gpu
        self.device = f"MLX on {'gpu' if self.is_gpu else 'cpu'}"

    def buffer(self, tensor: Tensor) -> Buffer:
        return _MlxBuffer(tensor, self.mx)

    def array(self, values: NDArray[Any]) -> Any:
        return self.mx.array(values)

    def cast(self, array: Any, name: str) -> Any:
        return array.astype(getattr(self.mx, name))

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.mx.array)

    def call(self, function: Callable[[], Any]) -> Any:
        with self.mx.stream(self._place):
            result = function()
            self.mx.eval(result)
        return result


class _MlxBuffer(Buffer):
    """MLX never writes to an array, so results are put in through NumPy's view of its memory."""

    def __init__(self, tensor: Tensor, mx: Any) -> None:
        super().__init__(tensor)
        self._mx, self._memory = mx, mx.array(self._initial)

    def read(self, view: View) -> Any:
        values = self._memory.view(getattr(self._mx, TYPES[self.dtype][0]))
        return self._mx.as_strided(values, view.shape, view.strides, self._first + view.offset)

    def write(self, view: View, array: Any) -> None:
        values = stored(array).values
        first = self._bytes().view(values.dtype)[self._first + view.offset :]
        strides = [stride * values.itemsize for stride in view.strides]
        np.lib.stride_tricks.as_strided(first, view.shape, strides)[...] = values.reshape(view.shape)

    def _bytes(self) -> NDArray[np.uint8]:
        return np.asarray(self._memory)


FRAMEWORKS = {"torch": Torch, "mlx": Mlx}
