"""Holds a graph against the model's own code, on other tokens and at another length than it was read at.

Each tap is computed from the model's values of the taps before it, so a node that is wrong shows at the next tap, and
nowhere else. That happens while the model runs, so that only the values that are still needed are kept.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from layerdiff._arrays import Stored
from layerdiff._taps import Taps
from layerdiff._torch_hooks import tapped
from layerdiff.graph.evaluate import Run, evaluate, ranking
from layerdiff.graph.nodes import Node, ancestors
from layerdiff.graph.taps import OneStep

#: The relative error of a row. The model computes in f32, whose own error is a hundredth of this.
MAX_ERROR = 2e-4
CHOICES = ("top_k", "choose_experts", "choose_keys")


def forward(model: Any, tokens: Tensor, taps: Taps, **more: Tensor) -> None:
    """Runs the model once, without a cache. As in the recorder's runs, it gets no attention mask."""
    with torch.no_grad(), tapped(model, taps):
        result = model(input_ids=tokens[None], use_cache=False, **more)
        taps.keep("logits", result.logits)


def wrong_nodes(model: Any, taps: dict[str, Node], run: Run) -> list[Node]:
    """The tapped nodes that do not give what the model gives."""
    check = _Check(taps, run)
    more = {"position_ids": run.positions[None]} if run.positions[0] else {}
    forward(model, run.tokens, Taps(OneStep(len(run.tokens), check.take)), **more)
    return [node for name, node in taps.items() if name not in check.right]


class _Check:
    """Takes the taps as the model gives them, and notes those that the graph computes alike."""

    def __init__(self, taps: dict[str, Node], run: Run) -> None:
        self.right: set[str] = set()
        self._taps, self._run = taps, run
        self._values: dict[Node, Tensor] = {}
        #: How many taps and nodes still need each node's values.
        self._uses = Counter([*taps.values(), *(each for node in ancestors([*taps.values()]) for each in node.inputs)])

    def take(self, name: str, tensor: Stored) -> None:
        if (node := self._taps.get(name)) is None or tensor.values.shape != (len(self._run.tokens), node.width):
            return
        got = torch.tensor(tensor.values, dtype=torch.float64)
        if node.op == "gap" or self._is_right(node, got):
            self.right.add(name)
        self._values[node] = got
        self._release(node)

    def _is_right(self, node: Node, got: Tensor) -> bool:
        if node.op in CHOICES and node not in self._values:
            # Ties may go either way, so two choices are the same if their scores are. The id -1 pads, and gets 0.
            scores = torch.nn.functional.pad(ranking(node, *map(self._value, node.inputs)), (1, 0))
            got, own = (scores.gather(1, ids.long() + 1).sort(1).values for ids in (got, self._value(node)))
        else:
            own = self._value(node)
        limit = MAX_ERROR * got.norm(dim=1).mean()
        # An infinite value, such as the score of a choice that the graph rules out, would let any error pass.
        return bool(limit.isfinite() and ((own - got).norm(dim=1) <= limit).all())

    def _value(self, node: Node) -> Tensor:
        """It does not recurse, as a chain of nodes may be longer than Python's stack allows."""
        pending = [node]
        while pending:
            last = pending[-1]
            if last in self._values:
                pending.pop()
            elif missing := [each for each in last.inputs if each not in self._values]:
                pending += missing
            else:
                unknown = torch.zeros(len(self._run.tokens), last.width, dtype=torch.float64)
                inputs = [self._values[each] for each in last.inputs]
                self._values[last] = unknown if last.op == "gap" else evaluate(last, inputs, self._run)
                for each in last.inputs:
                    self._release(each)
        return self._values[node]

    def _release(self, node: Node) -> None:
        self._uses[node] -= 1
        if self._uses[node] == 0:
            del self._values[node]
