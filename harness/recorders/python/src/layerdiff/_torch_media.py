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


def media_rows(
    config: Any, ids: NDArray[Any], named: dict[str, Any], grids: Any, unmodelled: list[str]
) -> dict[str, NDArray[Any]]:
    """The lists `given` and `image_cells`, with a row for each of `ids`.

    `generate` runs a tower itself and hands on only the result, so `grids` are those that a tower was last given.
    """
    given, cells = np.zeros(ids.size, np.bool_), np.full((ids.size, 3), NONE)
    for kind, argument in MEDIA.items():
        if argument not in named and kind not in named.get("mm_encoder_outputs", ()):
            continue
        is_own = ids == getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))
        given |= is_own.ravel()
        if kind == "audio" or not is_own.any():
            continue
        merged = getattr(getattr(config, "vision_config", None), "spatial_merge_size", None)
        own = _in_grids(is_own, named.get(f"{kind}_grid_thw", grids), merged or 1)
        cells[is_own.ravel()] = _in_rows(is_own) if own is None else own
        if kind == "video":
            unmodelled.append("the model was given a video, whose frames may have other positions than images have")
        elif own is None and "mrope" in config.get_text_config().to_json_string():
            unmodelled.append("the model was given an image without its grid; pass the pixels inside the block")
    return {"given": given, "image_cells": cells}


def _in_grids(is_own: NDArray[np.bool_], grids: Any, merged: int) -> NDArray[Any] | None:
    """The frame, row and column of each token of the images, if `grids` hold them. Beams repeat each sequence."""
    shapes = [] if grids is None else [(t, h // merged, w // merged) for t, h, w in stored(grids).values.tolist()]
    cells = np.concatenate([np.empty((0, 3), np.int64), *(np.indices(shape).reshape(3, -1).T for shape in shapes)])
    repeats = int(is_own.sum()) // max(len(cells), 1)
    counts = is_own[:: max(repeats, 1)].sum(1)
    if counts.sum() != len(cells) or counts.sum() * repeats != is_own.sum():
        return None
    return np.concatenate([np.tile(own, (repeats, 1)) for own in np.split(cells, counts.cumsum()[:-1])])


def _in_rows(is_own: NDArray[np.bool_]) -> NDArray[Any]:
    """The same where each run of tokens is an image with one row of cells."""
    edges = np.flatnonzero(np.diff(np.pad(is_own, ((0, 0), (1, 1))).ravel()))
    return np.concatenate([np.indices((1, 1, length)).reshape(3, -1).T for length in edges[1::2] - edges[::2]])
