"""The settings that a graph file was made for, which the program holds against a checkpoint's config.json."""

import copy
import json
import math
from pathlib import Path
from typing import Any

Settings = dict[str, Any]
#: The keys that RoPE's settings have even with no scaling.
UNSCALED = {"rope_type", "rope_theta", "partial_rotary_factor"}


def settings_of(folder: Path, config: Any) -> Settings:
    """The keys `config` and `required` of a graph file.

    The program compares the settings that both sides have. So that it notices one that is added, `config` has the
    folder's config.json and what transformers takes for each setting that the file leaves out. So that it notices one
    that is removed, `required` lists those without which transformers would build another model.
    """
    stated = json.loads((folder / "config.json").read_bytes())
    taken, text = json.loads(config.to_json_string(use_diff=False)), config.get_text_config()
    holder = next((key for key in stated if vars(config).get(key) is text), None)
    required = [f"{holder}.{key}" for key in _required(stated[holder], text)] if holder else _required(stated, text)
    return {"config": _finite(_completed(stated, taken)), "required": required}


def _required(stated: Settings, config: Any) -> list[str]:
    def built(without: str | None) -> Settings | None:
        try:
            own = copy.deepcopy({key: value for key, value in stated.items() if key != without})
            return dict(type(config)(**own).to_dict())
        except Exception:  # noqa: BLE001 - A config may reject the absence of a setting in any way.
            return None

    whole, required = built(None) or {}, []
    for key in stated:
        rest = built(key)
        # A key that has no default is a note that transformers only passes on.
        if rest is None or any(whole.get(name) != value for name, value in rest.items()):
            required.append(key)
    if "rope_parameters" in required:
        # The program takes `rope_parameters` for either of the older keys.
        required.remove("rope_parameters")
        required += [
            "rope_theta",
            *(["rope_scaling"] * bool(_in_older_spelling(stated["rope_parameters"]).get("rope_scaling"))),
        ]
    return required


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
