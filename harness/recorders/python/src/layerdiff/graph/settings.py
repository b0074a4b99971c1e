"""The settings that a graph file was made for, which the program holds against a checkpoint's config.json."""

import json
import math
from pathlib import Path
from typing import Any

Settings = dict[str, Any]
#: The keys that RoPE's settings have even with no scaling.
UNSCALED = {"rope_type", "rope_theta", "partial_rotary_factor"}


def settings_of(folder: Path, config: Any) -> Settings:
    """The folder's config.json, and what transformers' `config` takes for each setting that the file leaves out.

    The program compares only the keys that both sides have, so without those it would miss a setting that is added.
    """
    stated = json.loads((folder / "config.json").read_bytes())
    return _finite(_completed(stated, json.loads(config.to_json_string(use_diff=False))))


def _completed(stated: Settings, taken: Settings) -> Settings:
    # A default of None is often worked out later, and another file of the same model may state the result.
    settings = {key: value for key, value in taken.items() if value is not None and not key.startswith("_")}
    if isinstance(rope := taken.get("rope_parameters"), dict):
        settings |= _in_older_spelling(rope)
    for key, value in stated.items():
        is_nested = isinstance(value, dict) and isinstance(taken.get(key), dict)
        settings[key] = _completed(value, taken[key]) if is_nested else value
    return settings


def _in_older_spelling(rope: Settings) -> Settings:
    """transformers still reads these keys, and model cards tell their users to add them for a longer context."""
    if "rope_type" not in rope:  # Each kind of layer has its own.
        return {}
    scaling = None if rope["rope_type"] == "default" and rope.keys() <= UNSCALED else rope
    return {"rope_theta": rope.get("rope_theta"), "rope_scaling": scaling and {"type": rope["rope_type"], **scaling}}


def _finite(settings: Settings) -> Settings:
    """Without the settings that have an infinite number, which JSON cannot hold."""
    own = {key: _finite(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in own.items() if _is_finite(value)}


def _is_finite(value: object) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
