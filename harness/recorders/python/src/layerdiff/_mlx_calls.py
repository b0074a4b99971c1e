"""What an mlx-lm model is asked to do, beyond taking the next tokens."""

from collections.abc import Iterator
from typing import Any

from layerdiff._arrays import stored, type_name
from layerdiff._calls import Call
from layerdiff._taps import is_integer


def check(root: Any, model: Any, named: dict[str, Any], call: Call) -> None:
    """`model` is `root` or a module inside it, and is being called with these arguments."""
    # Other models have conventions of their own, but may use mlx-lm's caches.
    if any(each.__module__.startswith(("mlx_lm.", "mlx_vlm.")) for each in type(model).__mro__):
        # The models have many names for their first argument, which is the token ids.
        ids = {name for name in list(named)[:1] if is_integer(named[name])} | {"inputs", "input_ids"}
        for name in ids & named.keys():
            if named[name].size > 0:
                call.check_ids(named[name])
        call.check_others(named, ids)
        if "cache" not in named:
            call.check_cache_length(0)

    layers = list(_flattened(named.get("cache")))
    # The class says what the model's windows are, even where this instance has been given other caches.
    own = list(_flattened(type(root).make_cache(root))) if hasattr(type(root), "make_cache") else []
    for index, layer in enumerate(layers):
        if hasattr(layer, "max_size"):
            window = getattr(own[index], "max_size", None) if index < len(own) else None
            call.check_eviction(layer.max_size, getattr(layer, "keep", 0), window)
        if type_name(padding := getattr(layer, "left_padding", None)) and (stored(padding).values > 0).any():
            call.unmodelled.append("the model was given a padded row, whose cache has left padding")
    offsets = [layer.offset for layer in layers if isinstance(getattr(layer, "offset", None), int)]
    if offsets:
        call.check_cache_length(offsets[0])


def _flattened(caches: Any) -> Iterator[Any]:
    for layer in caches if isinstance(caches, list | tuple) else []:
        yield from getattr(layer, "caches", [layer])
