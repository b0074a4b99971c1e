"""This module says what a reported fault is, and has the means to plant one and to record its run."""

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import layerdiff
import torch
import zoo

SEED = 0
#: The first step is longer than any window in the zoo, and later ones continue it with one token or with several.
WIDTHS = (19, 1, 1, 6, 2, 1, 1)


@dataclass(frozen=True)
class Engine:
    """This holds a model that may be changed freely. Changes to transformers itself end with the run."""

    model: Any
    undo: ExitStack

    def modules(self, pattern: str) -> list[Any]:
        """Gives the modules whose paths match a shell pattern, and raises `LookupError` if there are none."""
        if found := [module for path, module in self.model.named_modules() if fnmatchcase(path, pattern)]:
            return found
        raise LookupError(f"no module matches {pattern}")

    def rewrite(self, pattern: str, change: Callable[..., Any]) -> None:
        """Makes each matching module return `change(module, result, *inputs)`, which is what a recorder then sees."""
        for module in self.modules(pattern):
            module.register_forward_hook(lambda module, inputs, result: change(module, result, *inputs))

    def wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a function of the family's modelling file with a wrapper, whose first argument is the original."""
        source = sys.modules[type(self.model).__module__]
        self.undo.enter_context(patch.object(source, name, partial(wrapper, getattr(source, name))))


Plant = Callable[[Engine], None]


@dataclass(frozen=True)
class Fault:
    """This is the mechanism of one report, with the model that it is planted in."""

    #: The report is named as owner/repo#number.
    source: str
    family: str
    #: The first wrong tap matches this shell pattern.
    tap: str
    #: This sentence says what the faulty op does.
    truth: str
    plant: Plant
    #: These replace the zoo's settings, also for the healthy twin.
    settings: zoo.Settings | None = None
    #: This changes the weights before they are saved, where the zoo's would hide the fault.
    prepare: Callable[[Any], None] | None = None

    @property
    def name(self) -> str:
        return self.plant.__name__

    @torch.no_grad()
    def make(self, folder: Path) -> None:
        """Saves the checkpoint that the faulty run and its healthy twin share."""
        zoo.make(self.family, SEED, folder, self.settings)
        if self.prepare:
            model = zoo.load(folder)
            self.prepare(model)
            model.to(torch.bfloat16).save_pretrained(folder)

    @torch.no_grad()
    def record(self, folder: Path, trace: Path, *, is_faulty: bool) -> None:
        """Runs the checkpoint in bf16, on the same tokens each time."""
        model, rng = zoo.load(folder, torch.bfloat16), random.Random(SEED)
        with ExitStack() as undo:
            if is_faulty:
                self.plant(Engine(model, undo))
            layerdiff.record(model, [[rng.randrange(4, 160) for _ in range(width)] for width in WIDTHS], trace)


def fault(source: str, family: str, tap: str, truth: str, **options: Any) -> Callable[[Plant], Fault]:
    """Gives a decorator that turns the function which plants a fault into the `Fault`."""
    return lambda plant: Fault(source, family, tap, truth, plant, **options)
