"""Finds the lengths at which a model's Python code takes another branch, which no short run would show."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def compared_settings(model: torch.nn.Module, tokens: int, limits: set[int]) -> Iterator[None]:
    """Adds each of the model's settings to `limits` if it is larger than the number of tokens and is compared with it."""

    def noting(compare: Callable[[int, Any], bool]) -> Callable[[int, Any], bool]:
        def method(setting: int, other: Any) -> bool:
            if type(other) is int and other == tokens:
                limits.add(int(setting))
            return compare(int(setting), other)

        return method

    setting = type(
        "Setting", (int,), {f"__{name}__": noting(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")}
    )
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    with ExitStack() as undo:
        for holder in (*model.modules(), *configs.values()):
            large = {
                key: setting(value) for key, value in vars(holder).items() if type(value) is int and value > tokens
            }
            undo.callback(vars(holder).update, {key: int(value) for key, value in large.items()})
            vars(holder).update(large)
        yield
