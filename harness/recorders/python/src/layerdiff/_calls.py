"""Holds the call of a model against the step that stands for it, in the same way for every framework.

A step of `hooks` says that each token has the next position and sees the tokens before it. The judge would take anything else
for a fault, so what else a call asks for is put into words here. `watch` describes more, and shares the rest.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import stored, type_name


def arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call by their names, without those that are None."""
    named = dict(zip(inspect.signature(function).parameters, args, strict=False)) | dict(kwargs)
    return {name: value for name, value in named.items() if value is not None}


def refuse_batch(shape: tuple[int, ...]) -> None:
    """`shape` has an entry for each token of each sequence."""
    if len(shape) == 2 and shape[0] > 1:
        raise ValueError(f"this is a batch of {shape[0]}, and `hooks` takes one sequence; use `layerdiff.watch`")


def evictions(length: int, size: int, keep: int, window: int | None) -> Iterator[str]:
    """A cache layer of `size` positions always keeps its first `keep`, and the model's own has `window`."""
    if length > size and keep > 0:
        yield f"a rotating cache kept its first {keep} tokens and dropped later ones"
    elif length > size and (window is None or size < window):
        yield f"a cache of {size} positions dropped tokens that the model attends to"


def other_arrays(named: Mapping[str, Any], known: set[str]) -> Iterator[str]:
    """Any further array, such as an image or a row of embeddings, may change what the tokens stand for."""
    for name, value in named.items():
        first = value[0] if isinstance(value, list | tuple) and value else value
        if name not in known and type_name(first) and hasattr(first, "shape"):
            yield f"the model was given {name}, which token ids do not describe"


def without_ids(model: Any) -> Iterator[str]:
    """What `model` lacks if it is given embeddings in place of its tokens."""
    if any(path.endswith("embed_tokens_per_layer") for path, _ in model.named_modules()):
        yield "the model was given embeddings, and its layers also look up the token ids; pass those"


@dataclass
class Call:
    """The first call of a model in one step."""

    ids: list[int]
    start: int
    #: Whether the caller keeps the cache. Where the recorder does, a wrong length is the engine's fault.
    has_own_cache: bool
    #: What the engine did that a trace cannot describe, as clauses.
    unmodelled: list[str] = field(default_factory=list)
    is_seen: bool = False

    def begin(self, ids: list[int], start: int) -> None:
        """Goes on to another step."""
        self.ids, self.start, self.is_seen = ids, start, False

    @property
    def stop(self) -> int:
        """The position after the step."""
        return self.start + len(self.ids)

    def check_ids(self, ids: Any) -> None:
        refuse_batch(tuple(ids.shape))
        if stored(ids).values.ravel().tolist() != self.ids:
            raise ValueError("the model was given other tokens than the step has; use one `hooks` block for each call")

    def check_positions(self, positions: Any) -> None:
        """Multimodal RoPE has several rows of them, which are alike for text."""
        given = stored(positions).values
        if given.shape[-1:] != (len(self.ids),) or (given != np.arange(self.start, self.stop)).any():
            self.unmodelled.append("the model was given position ids other than the step's consecutive ones")

    def check_cache_length(self, length: int) -> None:
        if self.has_own_cache and length != self.start:
            self.unmodelled.append(f"the cache held {length} tokens before a step that starts at position {self.start}")

    def check_mask(self, sees: NDArray[np.bool_], window: int | None) -> None:
        """`sees` is `[..., queries, keys]`. A cache may have dropped early keys, or have room for later ones."""
        queries, keys = len(self.ids), sees.shape[-1]
        newest = np.arange(queries)[:, None] + min(self.start, keys - queries)
        age = newest - np.arange(keys)
        if sees.shape[-2] != queries or (sees != (age >= 0) & (age < (window or keys))).any():
            self.unmodelled.append("the model was given an attention mask other than its own causal one")
