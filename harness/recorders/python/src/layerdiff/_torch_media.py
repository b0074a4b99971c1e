"""The images and the audio in a call of a transformers model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import stored
from layerdiff._rows import NONE
from layerdiff._torch_calls import is_transformers

# The argument that brings each kind of medium. Its tokens have the id that the config names after the kind.
MEDIA = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}
# Parts of the names of arguments that only go to a tower.
TOWER_ARGUMENTS = ("pixel", "image", "video", "audio", "feature", "token_type_ids", "vision", "spatial", "rope_deltas")


def text_model(model: Any) -> tuple[Any, Callable[[str], bool]]:
    """The part of `model` that takes embeddings through the text layers, and a test for the paths outside any tower."""
    towers = [
        key
        for key in ("vision_config", "audio_config")
        if hasattr(getattr(model.config, "thinker_config", model.config), key)
    ]
    owner = getattr(model, "thinker", model)
    table, head = owner.get_input_embeddings() if towers else None, owner.get_output_embeddings() if towers else None
    holders = [
        (path, each) for path, each in model.named_modules() if is_transformers(each) and table in each.children()
    ]
    if not holders:
        return None, bool
    (inside, text), heads = holders[-1], [path for path, each in model.named_modules() if each is head]
    return text, lambda path: path in heads or f"{path}.".startswith(f"{inside}.")


def media_rows(config: Any, ids: NDArray[Any], named: dict[str, Any], unmodelled: list[str]) -> dict[str, NDArray[Any]]:
    """The lists `given` and `image_cells`, with a row for each of `ids`."""
    given, cells = np.zeros(ids.size, np.bool_), np.full((ids.size, 3), NONE)
    for kind, argument in MEDIA.items():
        token = next(
            (id for end in ("id", "index") if (id := getattr(config, f"{kind}_token_{end}", None)) is not None), None
        )
        # `generate` may run a tower itself, and hand on the result.
        if not any(
            name == argument or name.startswith((f"{kind}_outputs", f"{kind}_hidden", "mm_encoder")) for name in named
        ):
            continue
        given |= (is_own := ids == token).ravel()
        if kind != "audio" and is_own.any():
            cells[is_own.ravel()] = _cells(config, is_own, named.get(f"{kind}_grid_thw"))
        if kind == "video" and is_own.any():
            unmodelled.append("the model was given a video, whose frames may have other positions than images have")
    return {"given": given, "image_cells": cells}


def _cells(config: Any, is_own: NDArray[np.bool_], grids: Any) -> NDArray[Any]:
    """The frame, row and column of each token of the images. Without a grid, each run of tokens is one row of cells."""
    merged = getattr(getattr(config, "vision_config", None), "spatial_merge_size", 1)
    shapes = [] if grids is None else [(t, h // merged, w // merged) for t, h, w in stored(grids).values.tolist()]
    if sum(np.prod(shape) for shape in shapes) != is_own.sum():
        edges = np.flatnonzero(np.diff(np.pad(is_own, ((0, 0), (1, 1))).ravel()))
        shapes = [(1, 1, length) for length in edges[1::2] - edges[::2]]
    return np.concatenate([np.indices(shape).reshape(3, -1).T for shape in shapes])
