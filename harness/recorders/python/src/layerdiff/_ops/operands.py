"""Turns a case of one of the suite's ops into the arguments of a function. docs/pytest.md lists them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._ops.function import Declined, Function, constant
from layerdiff._ops.memory import Buffer, Tensor, View, rounded

NORMS, ROPES, ATTENTIONS = ("rms_norm", "layer_norm"), ("rope", "general_rope"), ("attention", "general_attention")
#: The names of each op's inputs.
INPUTS = {
    **dict.fromkeys((*NORMS, *ROPES, "matmul", "softmax", "scale", "soft_cap", "unary", "reduce"), ("x",)),
    **dict.fromkeys(("silu", "gelu", "gelu_tanh", "sigmoid"), ("x",)),
    **dict.fromkeys(ATTENTIONS, ("q", "k", "v")),
    **dict.fromkeys(("add", "mul", "binary"), ("a", "b")),
    **dict.fromkeys(("top_k", "choose_experts"), ("logits",)),
    **dict.fromkeys(("router_weights", "expert_weights"), ("logits", "ids")),
    "weighted_sum": ("x", "weights"),
    "embed": (),
}
#: The further inputs of attention, by the setting that brings each.
MORE_INPUTS = {"distances": "position_bias", "chosen_keys": "key_ids"}
#: These inputs hold indices.
INDICES = ("ids", "key_ids")
#: The arguments that are worked out from a case, besides its own fields.
DERIVED = {
    **dict.fromkeys(ROPES, ("start", "positions", "cos", "sin")),
    **dict.fromkeys(ATTENTIONS, ("start", "positions", "mask")),
    "embed": ("token_ids",),
}
#: A function need not take these settings, as its other arguments show them or they change nothing for it.
IMPLIED = {"heads", "kv_heads", "head_dim", "rows", "columns", "format", "frequencies", "axes"}
_FREQUENCIES = {"theta", "scaling", "factor", "factors", "pairs", "low_freq_factor", "high_freq_factor"}
_FREQUENCIES |= {"original_context", "beta_slow", "beta_fast", "truncate"}
#: A function that takes one of these arguments has all that it needs of those settings.
STANDS_FOR = {
    "mask": {"window", "chunk"},
    "frequencies": _FREQUENCIES,
    "cos": _FREQUENCIES | {"amplitude", "offset"},
    "weight": {"values"},
    **{name: {setting} for setting, name in MORE_INPUTS.items()},
}
DENSE = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Step:
    """One call of a kernel. Its inputs and its output are `[tokens, width]`."""

    tokens: list[int]
    start: int
    inputs: list[View]
    caches: list[Buffer]
    output: View


def _parsed(text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text


def _short(key: str) -> str:
    """The parts of an op's one matrix need no prefix."""
    return key.removeprefix("weight.")


class OpKernel:
    """The function, for one op with its settings in one type."""

    def __init__(self, function: Function, offer: dict[str, Any], settings: dict[str, str]) -> None:
        self._function, self._op, self._dtype = function, offer["op"], offer["type"]
        self._gives_ids = offer["gives_ids"]
        self._settings = {_short(key): _parsed(text) for key, text in settings.items()} | offer["typed"]
        self._tensor_names = {*map(_short, offer["tensors"])}
        self._inputs = [*INPUTS[self._op], *(name for key, name in MORE_INPUTS.items() if self._settings.get(key))]
        self._weights: dict[str, Buffer] = {}
        self._frequencies: NDArray[np.float64] = np.zeros(0)
        #: The values that a norm takes together.
        self._length = 0

    def offers(self) -> set[str]:
        """The names of all arguments that it can give."""
        names = {*self._inputs, *self._settings, *self._tensor_names, *DERIVED.get(self._op, ())}
        names |= {*MORE_INPUTS.values()} if self._op == "general_attention" else set()
        names |= {"weight"} if "values" in names else set()
        return names if self._gives_ids else names | {"out"}

    def not_taken(self) -> set[str]:
        """What decides the result, and would not reach the function."""
        settings, takes = self._settings, self._function.takes
        usual = {"scaling": "default", "amplitude": 1, "adjacent": False, "first": 0, "offset": 0}
        if head_dim := settings.get("head_dim"):
            usual |= {"rotary_dim": head_dim, "value_dim": head_dim}
            usual |= {"scale": settings["scale"]} if math.isclose(settings.get("scale", 0), head_dim**-0.5) else {}
        needed = {key for key, value in settings.items() if value is not None and value != usual.get(key)}
        needed |= {*self._inputs, *self._tensor_names}
        needed |= {"start"} if self._op in ROPES and {"positions", "cos"}.isdisjoint(takes) else set()
        return needed.difference(IMPLIED, takes, *(STANDS_FOR.get(name, ()) for name in takes))

    def check_format(self, is_named: bool) -> None:
        """Many packed formats have parts of the same names, so a function gets only those that it has asked for."""
        stored, takes = self._settings.get("format"), self._function.takes
        if stored in DENSE and "weight" in takes and stored != self._dtype.lower():
            raise Declined("a `weight` of another type than the activations")
        if stored not in (None, *DENSE) and not is_named and "format" not in takes:
            raise Declined

    def load(self, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            name = "weight" if key == "weight.values" and "weight" in self._function.takes else _short(key)
            if name == "frequencies":
                self._frequencies, tensor = tensor.values, rounded(tensor.values, "F32")
            elif key in ("weight", "bias") and self._op in (*NORMS, "matmul"):
                tensor = rounded(tensor.floats(), self._dtype)
            if name in self._function.takes:
                self._weights[name] = self._function.framework.buffer(tensor)
        self._length = len(tensors["weight"].values) if self._op in NORMS else 0

    def run(self, step: Step) -> None:
        framework = self._function.framework
        positions = step.start + np.arange(len(step.tokens), dtype=np.int32)
        arguments: dict[str, Callable[[], Any]] = {
            **{key: constant(value) for key, value in self._settings.items()},
            **{name: weight.whole().read for name, weight in self._weights.items()},
            "token_ids": lambda: framework.array(np.array(step.tokens, np.int32)),
            "start": constant(step.start),
            "positions": lambda: framework.array(positions),
            "cos": lambda: framework.array(self._wave(np.cos, positions)),
            "sin": lambda: framework.array(self._wave(np.sin, positions)),
            "mask": lambda: framework.array(self._mask(positions)),
        }
        for inputs, output in self._calls(step):
            for name, view in zip(self._inputs, inputs, strict=True):
                arguments[name] = constant(framework.cast(view.read(), "int32") if name in INDICES else view.read())
            self._function.fill([output], arguments, self._weights, gives_ids=self._gives_ids)

    def _calls(self, step: Step) -> Iterator[tuple[list[View], View]]:
        """The inputs and the output of each call, in the shapes that the function knows."""
        if self._op in NORMS:
            for x, y in zip(_runs(step.inputs[0], self._length), _runs(step.output, self._length), strict=True):
                yield [x], y
        elif self._op in ROPES:
            row = (step.output.shape[1] // self._settings["head_dim"], self._settings["head_dim"])
            yield [step.inputs[0].split(*row)], step.output.split(*row)
        elif self._op in ATTENTIONS:
            heads, (q, k, v, *more) = self._settings["heads"], step.inputs
            cached = [_appended(*each, step.start) for each in zip(step.caches, (k, v), strict=True)]
            keys, values = (_heads_first(each, self._settings["kv_heads"]) for each in cached)
            yield [_heads_first(q, heads), keys, values, *more], _heads_first(step.output, heads)
        else:
            yield step.inputs, step.output

    def _wave(self, function: Any, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        angles = np.outer(positions + self._settings.get("offset", 0.0), self._frequencies)
        return np.asarray(function(angles) * self._settings["amplitude"], np.float32)

    def _mask(self, positions: NDArray[np.int32]) -> NDArray[np.bool_]:
        queries, keys = positions[:, None], np.arange(positions[-1] + 1, dtype=np.int32)
        sees = keys <= queries
        if window := self._settings.get("window"):
            sees &= keys > queries - window
        if chunk := self._settings.get("chunk"):
            sees &= keys // chunk == queries // chunk
        return sees


def _runs(rows: View, length: int) -> list[View]:
    """Views of two axes, in which each run of `length` values is a row. With gaps between tokens, each head takes one."""
    (tokens, width), stride = rows.shape, rows.strides[0]
    if stride == width:
        return [replace(rows, shape=(tokens * width // length, length), strides=(length, 1))]
    return [replace(rows, offset=rows.offset + first, shape=(tokens, length)) for first in range(0, width, length)]


def _appended(cache: Buffer, rows: View, start: int) -> View:
    """Writes `rows` to the cache from position `start` on, and gives all positions up to their last."""
    tokens, width = rows.shape
    View(cache, start * width, rows.shape, (width, 1)).write(rows.read())
    return View(cache, 0, (start + tokens, width), (width, 1))


def _heads_first(rows: View, heads: int) -> View:
    (tokens, width), stride = rows.shape, rows.strides[0]
    return replace(rows, shape=(1, heads, tokens, width // heads), strides=(tokens * stride, width // heads, stride, 1))
