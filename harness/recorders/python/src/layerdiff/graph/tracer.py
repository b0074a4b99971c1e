"""Watches every torch operator that a model calls, and hands it to the reader of its kind."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from layerdiff.graph import attention, lengths
from layerdiff.graph.calls import Call, Marks
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.labels import Labels, TokenAxis
from layerdiff.graph.masks import Positional
from layerdiff.graph.nodes import Node
from layerdiff.graph.operators import READERS
from layerdiff.graph.operators.indexing import ChosenMatrices
from layerdiff.graph.patterns.positions import position
from layerdiff.graph.weights import Weight, is_change, is_rearrangement

#: Their results share the memory of their argument, although torch does not call them views.
VIEWS = ("_unsafe_view", "unsafe_split", "unsqueeze_", "squeeze_", "transpose_", "t_", "detach_")


class Tracer(TorchDispatchMode):
    """While it is entered, the result of every operator gets labels or a mark that say what it holds."""

    def __init__(self, labels: Labels) -> None:
        super().__init__()
        self.labels = labels
        self.marks = Marks()
        #: The modules whose code has branched on their data, so that this run shows only one of its paths.
        self.branching: set[str] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes():
            yield

    def traced(self, function: Callable[..., Any], *args: Any) -> Any:
        """torch leaves the tracer while a reader runs. This enters it again, so a reader can spell an operator out."""
        with self:
            return function(*args)

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if function._can_decompose() and name not in READERS:
            # torch takes such an operator apart before it gets here, unless one of the readers has called it.
            return self.traced(partial(function.decompose, **kwargs), *args)
        if function.is_view or name in VIEWS or name.endswith("_like") or name.startswith("new_"):
            return function(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.numel()]
        call = Call(function, args, kwargs, self.labels, self.marks, self.traced)
        self.labels.limit(lengths.far_diagonal(call))
        if not any(self.labels.has(each) or self.marks.of(each) for each in tensors):
            return self._with_positions(call)
        if is_rearrangement(function, args) or is_change(name, args):
            return call.run()
        try:
            return self._read(call, tensors)
        except Unreadable as problem:
            return self._unread(call, tensors, str(problem))

    def _with_positions(self, call: Call) -> Any:
        """A model makes its positions by counting the tokens, or the ones in its attention mask."""
        result, tokens = call.run(), self.labels.tokens
        if call.name in ("arange", "cumsum") and result.numel() == tokens and (result.flatten().diff() == 1).all():
            first = float(result.flatten()[0])
            call.gives(position(call.graph, (("add", first),) if first else ()), TokenAxis(1, tokens))
        return result

    def _read(self, call: Call, tensors: list[Tensor]) -> Any:
        marks = [mark for mark in map(self.marks.of, tensors) if mark]
        if any(stored.changes for each in tensors if isinstance(each, Weight) for stored in each.tensors()):
            raise Unreadable("a weight that the model's code has changed")
        positional = [mark for mark in marks if isinstance(mark, Positional)]
        if call.name not in ("mm", "bmm"):
            if scores := next((mark for mark in marks if isinstance(mark, attention.Scores)), None):
                return attention.changed_scores(call, scores)
            if by_distance := next((mark for mark in marks if isinstance(mark, attention.DistanceBias)), None):
                return attention.changed_bias(call, by_distance)
            if any(isinstance(mark, ChosenMatrices) for mark in marks):
                raise Unreadable("arithmetic on the matrices of the chosen experts")
        if call.name == "gather" and positional and (bias := attention.distance_bias(call)) is not None:
            return bias
        if positional and not any(map(self.labels.has, tensors)):
            raise Unreadable("a function of the positions")
        result = READERS[call.name](call) if call.name in READERS else None
        if result is None:
            raise Unreadable(f"torch's {call.name}")
        self.labels.limit(Positional.joined(positional).thresholds)
        for tensor in tensors:
            self.labels.limit(lengths.first_change(call, tensor))
        return result

    def _unread(self, call: Call, tensors: list[Tensor], problem: str) -> Any:
        """Runs a call that no node stands for.

        A result that follows from the positions alone may still be used as a mask. Any other leads to a gap. With no
        tensor for a result, the call has handed a value to Python, which may branch on it.
        """
        marks = [mark for mark in map(self.marks.of, tensors) if mark]
        labelled = [each for each in tensors if self.labels.has(each)]
        has_weights = any(isinstance(each, Weight) for each in labelled)
        sources = [source for each in labelled if not isinstance(each, Weight) for source in self._sources(each)]
        positional = [mark for mark in marks if isinstance(mark, Positional)]
        results = [each for each in tree_leaves(call.run()) if isinstance(each, Tensor)]
        if not has_weights and len(positional) == len(marks) and all(source.is_positional for source in sources):
            mark = Positional.joined([*positional, Positional(thresholds=lengths.thresholds(call, sources))])
            for result in results:
                self.marks.set(result, mark)
            if not results:
                self.labels.limit(mark.thresholds)
        elif results:
            earlier = next((each.problem for each in sources if each.op == "unreadable"), None)
            for result in results:
                self.marks.set(result, None)
                self.labels.spoil(result, earlier or problem)
        else:
            self.branching.add(call.graph.module)
        return call.run()

    def _sources(self, tensor: Tensor) -> list[Node]:
        return self.labels.sources(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
