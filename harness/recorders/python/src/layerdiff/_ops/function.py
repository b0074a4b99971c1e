"""The function under test: which arguments it takes, and how one call of it is made and checked."""

import inspect
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layerdiff._arrays import type_name
from layerdiff._ops.memory import TYPES, Buffer, Framework, View

#: Gives each argument that a function may ask for, and is called only if it does.
Arguments = Mapping[str, Callable[[], Any]]
#: The innermost frames of a traceback that are shown.
FRAMES = 4


class Declined(Exception):
    """Raise this in a function under test for a case that it does not take. The case is counted, and not judged."""


class Misbehaved(Exception):
    """The function has done what no right kernel does. The arguments are the kind of answer, and its text."""


def constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def name_of(function: object) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


class Function:
    def __init__(self, function: Callable[..., Any], framework: Framework) -> None:
        self.name, self.framework = name_of(function), framework
        #: The traceback of its last exception.
        self.traceback = ""
        self._function = function
        #: The types in which it has given a result that fits.
        self._fitted: set[str] = set()
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise TypeError(f"{self.name} does not say what its parameters are called; wrap it in a function") from None
        self._parameters = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.takes = {each.name for each in self._parameters}
        self.needs = {each.name for each in self._parameters if each.default is each.empty}
        if "out" in self.takes and not framework.has_out:
            raise TypeError(f"{self.name} takes `out`, but an MLX function cannot write to an array; return the result")

    def call(self, arguments: Arguments) -> Any:
        """An argument that is missing or None leaves a parameter its default."""
        args, kwargs = [], {}
        for parameter in self._parameters:
            value = arguments[parameter.name]() if parameter.name in arguments else None
            value = parameter.default if value is None and parameter.name not in self.needs else value
            if parameter.kind == parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[parameter.name] = value
        try:
            return self.framework.call(lambda: self._function(*args, **kwargs))
        except Declined:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [frame for frame in frames if os.path.dirname(frame.filename) != os.path.dirname(__file__)]
            last = traceback.format_exception_only(error)
            self.traceback = "".join([*traceback.format_list(theirs[-FRAMES:]), *last]).rstrip()
            raise Misbehaved("raised", f"{type(error).__name__}: {error}".partition("\n")[0]) from error

    def fill(
        self, outputs: Sequence[View], arguments: Arguments, weights: Mapping[str, Buffer], *, gives_ids: bool = False
    ) -> None:
        """Has it write to `outputs`, or else puts its results there. The suite holds indices as f32."""

        def out() -> Any:
            return tuple(each.read() for each in outputs) if outputs[1:] else outputs[0].read()

        result = self.call({**arguments, "out": out})
        if "out" not in self.takes:
            results = list(result) if isinstance(result, tuple | list) else [result]
            if gives_ids and self.framework.is_array(result):
                results = [self.framework.cast(result, "float32")]
            self._check(results, outputs)
            for array, output in zip(results, outputs, strict=True):
                output.write(array)
        for name, weight in weights.items():
            if not weight.is_unchanged():
                raise Misbehaved("changed_weight", f"`{name}`, or the memory beside it, changed")

    def _check(self, results: list[Any], outputs: Sequence[View]) -> None:
        """A function whose first result in a type does not fit has misunderstood the op. After that, it is a fault."""
        got = [
            f"{type_name(each)} {list(each.shape)}" if self.framework.is_array(each) else type(each).__name__
            for each in results
        ]
        expected = [f"{TYPES[each.buffer.dtype][0]} {list(each.shape)}" for each in outputs]
        if got != expected:
            problem = f"{self.name} returned {' and '.join(got)}, where {' and '.join(expected)} is expected"
            if outputs[0].buffer.dtype not in self._fitted:
                raise TypeError(f"{problem}; return that, or fill a parameter `out`")
            raise Misbehaved("wrong_result", problem)
        self._fitted.add(outputs[0].buffer.dtype)
