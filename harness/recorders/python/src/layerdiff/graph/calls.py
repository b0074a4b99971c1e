"""One call of a torch operator, as the readers of operators see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from layerdiff.graph.labels import Labels, TokenAxis
from layerdiff.graph.nodes import Builder, Node
from layerdiff.graph.weights import Weight

Kind = TypeVar("Kind")


class Marks:
    """What is known of the tensors that have no row for each token, such as attention's scores.

    A mark belongs to a tensor's memory, so every view has it too.
    """

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[Any, object] = WeakKeyDictionary()

    def of(self, value: object) -> object:
        if isinstance(value, Tensor) and not isinstance(value, Weight):
            return self._marks.get(value.untyped_storage())
        return None

    def get(self, value: object, kind: type[Kind]) -> Kind | None:
        return mark if isinstance(mark := self.of(value), kind) else None

    def set(self, tensor: Tensor, mark: object) -> Tensor:
        self._marks[tensor.untyped_storage()] = mark
        return tensor


@dataclass
class Call:
    """An operator with its arguments, and all that is known about the tensors so far."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Labels
    marks: Marks
    #: Runs a function with every torch operator in it read in turn.
    traced: Callable[..., Any]
    _results: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The operator's name, without the underscore of a form that works in place."""
        return str(self.function.overloadpacket.__name__).rstrip("_")

    @property
    def graph(self) -> Builder:
        return self.labels.graph

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def number(self, value: object) -> float | None:
        """The value of an argument that is a plain number, or a tensor of just one."""
        if isinstance(value, Tensor):
            is_plain = value.numel() == 1 and not self.labels.has(value) and not self.marks.of(value)
            return float(value) if is_plain else None
        return float(value) if isinstance(value, int | float) else None

    def run(self) -> Any:
        """The operator's own result. It runs once, and may overwrite its first argument, so read that before."""
        if not self._results:
            self._results.append(self.function(*self.args, **self.kwargs))
        return self._results[0]

    def gives(self, node: Node, axis: TokenAxis, result: Tensor | None = None) -> Tensor:
        """Says that the result holds `node`. A `result` that is given spares the operator its work."""
        result = self.run() if result is None else result
        self.labels.define(result, node, axis)
        return result


#: It turns a call into nodes and gives the call's result, or `None` if it cannot read this form of the operator.
Reader = Callable[[Call], Any]
READERS: dict[str, Reader] = {}


def reads(*names: str) -> Callable[[Reader], Reader]:
    """Registers the one reader of these operators."""

    def register(reader: Reader) -> Reader:
        assert READERS.keys().isdisjoint(names)
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return register
