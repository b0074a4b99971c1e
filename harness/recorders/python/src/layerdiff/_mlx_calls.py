"""What an mlx-lm model is asked to do, beyond taking the next tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from layerdiff._arrays import stored, type_name
from layerdiff._calls import Call, evictions, other_arrays, without_ids
from layerdiff._mlx_caches import Caches
from layerdiff._rows import Batch
from layerdiff._taps import is_integer

EMBEDDINGS = ("input_embeddings", "inputs_embeds")


def check(root: Any, model: Any, named: dict[str, Any], call: Call) -> None:
    """`model` is `root` or a module inside it, and is being called with these arguments."""
    # Other models have conventions of their own, but may use mlx-lm's caches.
    if any(each.__module__.startswith(("mlx_lm.", "mlx_vlm.")) for each in type(model).__mro__):
        ids = _id_arguments(named)
        for name in ids:
            if named[name].size > 0:
                call.check_ids(named[name])
        call.unmodelled += other_arrays(named, ids)
        if "cache" not in named:
            call.check_cache_length(0)

    layers = list(_flattened(named.get("cache")))
    call.unmodelled += _evictions(root, layers, call.stop)
    for layer in layers:
        if type_name(padding := getattr(layer, "left_padding", None)) and (stored(padding).values > 0).any():
            call.unmodelled.append("the model was given a padded row, whose cache has left padding")
    offsets = [layer.offset for layer in layers if isinstance(getattr(layer, "offset", None), int)]
    if offsets:
        call.check_cache_length(offsets[0])


def place(root: Any, named: dict[str, Any], caches: Caches, unmodelled: list[str]) -> tuple[Batch, Any]:
    """Adds the rows of a call of `root`, or of a module inside it. Gives them with any embeddings that it is given."""
    embeddings = next((named[name] for name in EMBEDDINGS if name in named), None)
    if embeddings is None:
        batch = Batch(np.atleast_2d(stored(named[min(_id_arguments(named))]).values))
    else:
        batch = Batch(np.zeros(embeddings.shape[:2], np.int64))
        batch.columns["given"] = np.ones(batch.ids.size)
        unmodelled += without_ids(root)
    layers = list(_flattened(named.get("cache")))
    unmodelled += other_arrays(named, _id_arguments(named) | set(EMBEDDINGS))
    unmodelled += _evictions(root, layers, caches.place(layers, *batch.ids.shape))
    return batch, embeddings


def _id_arguments(named: dict[str, Any]) -> set[str]:
    """The models have many names for their first argument, which is the token ids."""
    return {name for name in list(named)[:1] if is_integer(named[name])} | {"inputs", "input_ids"} & named.keys()


def _evictions(root: Any, layers: list[Any], length: int) -> Iterator[str]:
    # The class says what the model's windows are, even where this instance has been given other caches.
    own = list(_flattened(type(root).make_cache(root))) if hasattr(type(root), "make_cache") else []
    for index, layer in enumerate(layers):
        if hasattr(layer, "max_size"):
            window = getattr(own[index], "max_size", None) if index < len(own) else None
            yield from evictions(length, layer.max_size, getattr(layer, "keep", 0), window)


def _flattened(caches: Any) -> Iterator[Any]:
    for layer in caches if isinstance(caches, list | tuple) else []:
        yield from getattr(layer, "caches", [layer])
