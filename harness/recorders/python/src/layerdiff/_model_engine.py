"""A transformers or mlx-lm model as an engine."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from layerdiff._calls import Call
from layerdiff._engine import Engine, Step, Unsupported
from layerdiff._record import framework_of
from layerdiff._taps import Taps

WARM_UP_TOKENS = 8


class ModelEngine(Engine):
    """Serves a transformers or mlx-lm model, with a tap on every module. It puts the model in eval mode.

    `generate` is the library's own loop. It speculates with `draft_model` if there is one, and in transformers by
    prompt lookup if not. The set-up steps are `warm-up` and `reload`, and `actions` takes more.
    """

    def __init__(self, model: Any, draft_model: Any = None) -> None:
        self._framework = framework_of(model)
        self._library = import_module(f"{self._framework.__name__}_engine")
        self.model, self.draft_model = model, draft_model
        model.eval()
        self.name = self._framework.engine(model)
        self.vocabulary, self.precision, self.window, self.allow = self._library.describe(model)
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

    def reset(self) -> None:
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
