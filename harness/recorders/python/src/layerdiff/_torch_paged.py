"""Places the tokens of transformers' continuous batching, whose calls pack the requests into one row."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from layerdiff._cache_records import around_methods
from layerdiff._rows import NONE, UNKNOWN, Rows

SCHEDULER = "transformers.generation.continuous_batching.input_outputs"


class Requests:
    """A request's history is that of its own tokens. The page tables are not consulted, as they are under test."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        # Each request of the next call, with the tokens that its pages hold and the number of new ones.
        self._next: list[tuple[str, list[int], int]] = []
        # The number of each prefix that has been computed, by the number of the prefix before it and its last token.
        self._prefixes: dict[tuple[int, int], int] = {}
        self._first_row: dict[int, int] = {}
        self._held: dict[str, tuple[list[int], list[int]]] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        def prepare(method: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            requests = args[0] if args else kwargs["requests_in_batch"]
            states = [(each.state, each.query_length) for each in requests]
            self._next = [
                (state.request_id, (state.initial_tokens + state.generated_tokens)[: state.position_offset], count)
                for state, count in states
            ]
            return method(inputs, *args, **kwargs)

        with suppress(ImportError):
            import_module(SCHEDULER)
        base = getattr(sys.modules.get(SCHEDULER), "ContinuousBatchingIOs", type("Absent", (), {}))
        with around_methods(base, {"prepare_batch_tensors": prepare}):
            yield

    @property
    def is_warm_up(self) -> bool:
        """Such a call reads pages that nothing has written."""
        return not self._next or self._next[0][0].startswith("__warmup")

    def place(self, ids: list[int]) -> None:
        """Adds the rows of the next call."""
        rest = iter(ids)
        for request, tokens, count in self._next:
            history, prefixes = self._history(request, tokens)
            for _ in range(count):
                self._rows.add_after(history)
                key = (prefixes[-1] if prefixes else NONE, next(rest))
                prefixes.append(self._prefixes.setdefault(key, len(self._prefixes)))
                self._first_row.setdefault(prefixes[-1], history[-1])
            self._held[request] = (history, prefixes)
        for _ in rest:
            self._rows.add_padding()

    def _history(self, request: str, tokens: list[int]) -> tuple[list[int], list[int]]:
        """The rows of `tokens` and the numbers of their prefixes. Another request has computed those of a cache hit."""
        history, prefixes = self._held.get(request, ([], []))
        if len(history) == len(tokens):
            return history, prefixes
        prefixes = []
        for token in tokens:
            prefixes.append(self._prefixes.get((prefixes[-1] if prefixes else NONE, token), UNKNOWN))
        return [self._first_row.get(prefix, UNKNOWN) for prefix in prefixes], prefixes
