"""Follows which rows of a trace a framework's cache holds, for each sequence of its batch.

The record lies on the cache itself, so that a copy of the cache has it too. It changes as the cache's methods are asked
to change the cache, and not as they do, so a method that mixes up sequences shows as a fault.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

ATTRIBUTE = "_layerdiff_held"


@dataclass(frozen=True)
class Held:
    """What one cache holds."""

    #: For each sequence of the batch, the row in each slot.
    histories: list[list[int]]
    #: Whatever else a recorder has to remember about the cache.
    extra: Any = None
    #: The recording that the rows belong to.
    owner: str = ""

    def select(self, indices: Any) -> "Held":
        chosen = indices.tolist() if hasattr(indices, "tolist") else indices
        if chosen and isinstance(chosen[0], bool):
            chosen = [index for index, is_kept in enumerate(chosen) if is_kept]
        return Held([list(self.histories[index]) for index in chosen])


class CacheRecords:
    """The records of one recording."""

    def __init__(self) -> None:
        self._owner = uuid.uuid4().hex

    def get(self, cache: Any) -> Held | None:
        held: Held | None = getattr(cache, ATTRIBUTE, None)
        return held if held is not None and held.owner == self._owner else None

    def set(self, cache: Any, held: Held) -> None:
        setattr(cache, ATTRIBUTE, replace(held, owner=self._owner))


@contextmanager
def around_methods(base: type, arounds: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """For a while, each such method of `base` and its subclasses runs `around(method, self, *args, **kwargs)`."""

    def wrapped(around: Callable[..., Any], method: Any) -> Any:
        if isinstance(method, classmethod):
            return classmethod(wrapped(around, method.__func__))
        return lambda *args, **kwargs: around(method, *args, **kwargs)

    with ExitStack() as undo:
        for each in set(_family(base)):
            for name in arounds.keys() & vars(each).keys():
                undo.enter_context(patch.object(each, name, wrapped(arounds[name], vars(each)[name])))
        yield


def _family(base: type[Any]) -> Iterable[type[Any]]:
    return [base, *(each for child in base.__subclasses__() for each in _family(child))]
