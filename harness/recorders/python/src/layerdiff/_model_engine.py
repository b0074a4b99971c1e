"""A transformers or mlx-lm model as an engine."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np

from layerdiff._arrays import Stored
from layerdiff._calls import Call
from layerdiff._engine import Append, BatchStep, Engine, Step, Unsupported
from layerdiff._record import framework_of
from layerdiff._rows import Batch
from layerdiff._taps import Taps

WARM_UP_TOKENS = 8
SLOTS = 8


class ModelEngine(Engine):
    """Serves a transformers or mlx-lm model, with a tap on every module. It puts the model in eval mode.

    `generate` is the library's own loop. It speculates with `draft_model` if there is one, and in transformers by
    prompt lookup if not. The set-up steps are `warm-up` and `reload`, and `actions` takes more. A model that caches
    only keys and values takes batches, which run as the library's own padded ones.
    """

    def __init__(self, model: Any, draft_model: Any = None) -> None:
        self._framework = framework_of(model)
        self._library = import_module(f"{self._framework.__name__}_engine")
        self.model, self.draft_model = model, draft_model
        model.eval()
        self.name = self._framework.engine(model)
        self.vocabulary, self.precision, self.window, self.allow = self._library.describe(model)
        self.slots = SLOTS if self._library.can_batch(model) else 0
        self.actions: dict[str, Callable[[], object]] = {
            "warm-up": self._warm_up,
            "reload": lambda: self._library.reload(self.model),
        }
        # The shapes of earlier steps show where the tokens are, if those of a step alone do not.
        self._widths: dict[str, int] = {}
        self._heads_first: dict[str, bool] = {}
        if self.precision == "f32":
            # MLA expands its cached keys again in each step, with other rounding than an earlier reply has shown.
            self._widths |= {path: 0 for path, _ in model.named_modules() if path.endswith(".kv_b_proj")}
        self.reset()

    @property
    def cache(self) -> Any:
        """The library's own."""
        return self._feed.cache

    def step(self, step: Step) -> Any:
        call = Call(step.ids, step.start, has_own_cache=False)
        with ExitStack() as hooks:
            # Without taps the model runs untouched, which keeps a compiled one whole.
            if step.wants_taps:
                step.widths, step.heads_first = self._widths, self._heads_first
                hooks.enter_context(self._framework.watched(self.model, call))
                hooks.enter_context(self._framework.tapped(self.model, Taps(step)))
            logits = self._feed(step.ids)
        if call.unmodelled:
            raise ValueError(f"layerdiff cannot judge this step, as {call.unmodelled[0]}")
        self._position += len(step.ids)
        return logits

    def batch(self, step: BatchStep) -> Any:
        # A sequence that forks from another one of the step must wait for that one's keys.
        groups: list[list[Append]] = [[]]
        for each in step.sequences:
            if any(earlier.slot in (each.source, each.slot) for earlier in groups[-1]):
                groups.append([])
            groups[-1].append(each)
        parts = [self._padded_batch(group) for group in groups]
        names = [name for name in parts[0] if all(name in part for part in parts)]
        taps = {name: Stored(parts[0][name].dtype, np.concatenate([it[name].values for it in parts])) for name in names}
        for name in names[:-1]:
            step.tap(name, taps[name])
        return taps["logits"]

    def _padded_batch(self, group: list[Append]) -> dict[str, Stored]:
        """The taps of one call, without their padding. The logits come last."""
        lengths = [len(each.ids) for each in group]
        ids = np.array([each.ids + [0] * (max(lengths) - len(each.ids)) for each in group])
        padded = BatchStep([each._replace(ids=row) for each, row in zip(group, ids.tolist(), strict=True)])
        padded.widths, padded.heads_first = self._widths, self._heads_first
        taps, held = Taps(padded, Batch(ids)), [(self._slots.get(each.source), each.start) for each in group]
        with self._framework.tapped(self.model, taps):
            logits, caches = self._library.feed_batch(self.model, held, ids, lengths)
        taps.keep("logits", logits)
        self._slots |= {each.slot: cache for each, cache in zip(group, caches, strict=True)}
        is_token = (np.arange(ids.shape[1]) < np.array(lengths)[:, None]).ravel()
        whole = {name: tap for name, tap in padded.taps.items() if len(tap.values) == ids.size}
        return {name: Stored(dtype, values[is_token]) for name, (dtype, values) in whole.items()}

    def free(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def reset(self) -> None:
        self._slots: dict[int, Any] = {}
        self._feed, self._position = self._framework.Stepper(self.model), 0
        self._saved: tuple[Any, int] = (None, 0)

    def snapshot(self) -> None:
        if self._feed.has_hidden_state:
            raise Unsupported
        self._saved = (copy.deepcopy(self.cache), self._position)

    def rollback(self, position: int) -> int:
        """Has the library cut its cache short where it can, which it cannot past a window or with recurrent state."""
        if self._library.trim(self.cache, self._position - position):
            self._position = position
        else:
            self._feed.cache, self._position = copy.deepcopy(self._saved[0]), self._saved[1]
        return self._position

    def memory(self) -> int:
        return int(self._library.memory(self.model))

    def generate(self, prompt: list[int], count: int) -> list[int]:
        return [int(token) for token in self._library.generate(self.model, self.draft_model, prompt, count)]

    def _warm_up(self) -> None:
        self._feed([0] * WARM_UP_TOKENS)
        self.reset()
