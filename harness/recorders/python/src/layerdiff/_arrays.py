"""One view of NumPy, torch and MLX arrays."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FLOATS = {"float64": "F32", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class Stored(NamedTuple):
    """An array on the host, with its strides. NumPy has no bf16, so `values` then holds the bits."""

    dtype: str
    values: NDArray[Any]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a framework, which cannot have instances unless it has been imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def type_name(value: object) -> str:
    """Such as `bfloat16`, whichever framework the array belongs to. Empty for anything else."""
    try:
        return _name_of(value.dtype)  # type: ignore[attr-defined]
    except (AttributeError, TypeError):
        return ""


@lru_cache(maxsize=256, typed=True)
def _name_of(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def coarsest(arrays: Iterable[object]) -> str:
    """The coarsest float type among them, as the program names it."""
    found = {FLOATS.get(type_name(array)) for array in arrays}
    return next((dtype for dtype in ("BF16", "F16") if dtype in found), "F32").lower()


def stored(array: Any) -> Stored:
    """Shares the array's memory if that is on the host. float64 is rounded to float32."""
    name = type_name(array)
    if name not in FLOATS and not name.startswith(("int", "uint")):
        raise TypeError(f"cannot record {name or type(array).__name__}; pass an array of floats or integers")
    if is_instance(array, "torch", "Tensor"):
        # A tensor that is split over processes gives this one's part.
        array = (array.to_local() if hasattr(array, "to_local") else array).detach().cpu()
        array = (array.view(sys.modules["torch"].int16) if name == "bfloat16" else array).numpy()
    elif name == "bfloat16":
        array = array.view(sys.modules["mlx.core"].int16 if is_instance(array, "mlx.core", "array") else np.int16)
    values = np.asarray(array, np.float32 if name == "float64" else None)
    return Stored(FLOATS[name], values) if name in FLOATS else Stored("I64", values.astype(np.int64))
