"""Describes RoPE's frequencies by the settings of a graph file, so that a wrong setting can be named."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.graph import vectors

Settings = dict[str, Any]
Floats = NDArray[np.float64]

#: transformers computes frequencies in f32, with a power and a few products.
F32_ERROR = 4e-6


def frequencies(settings: Settings, pairs: int, factors: str = "factors") -> Floats:
    """What a `rope` with these settings turns each pair by, for each position."""
    index = np.arange(pairs)
    plain: Floats = settings["theta"] ** (-index / pairs)
    match settings["scaling"]:
        case "divided":
            return plain / vectors.values(settings[factors]).numpy()
        case "linear":
            kept = np.zeros(pairs)
        case "proportional":
            return np.where(index < settings["pairs"], plain / settings["factor"], 0.0)
        case "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            kept = (settings["original_context"] * plain / math.tau - low) / (high - low)
        case "yarn":
            turns = np.array([settings["beta_fast"], settings["beta_slow"]])
            positions_a_radian = settings["original_context"] / (turns * math.tau)
            first, last = pairs * np.log(positions_a_radian) / math.log(settings["theta"])
            first, last = (math.floor(first), math.ceil(last)) if settings["truncate"] else (first, last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            kept = 1 - (index - first) / (last - first or 0.001)
        case _:
            return plain
    # Each pair keeps this share of its plain frequency, and the rest of it is divided by the factor.
    return plain * (kept.clip(0, 1) + (1 - kept.clip(0, 1)) / settings["factor"])


def settings_for(seen: Floats, config: dict[str, Any]) -> Settings:
    """The config's settings if they give the frequencies that were `seen`, and else ones that are fitted to them."""
    pairs, last = len(seen), abs(seen[-1])
    theta = float(last ** (-pairs / (pairs - 1))) if pairs > 1 and 0 < last < 1 else 10_000.0
    # The last frequency has been rounded to f32.
    theta = float(round(theta)) if math.isclose(theta, round(theta), rel_tol=3e-7) else theta
    fitted = {"theta": theta, "scaling": "default"}
    for settings in (*_candidates(config, config, int(np.count_nonzero(seen))), fitted):
        has_its_size = len(settings.get("factors", seen)) == pairs
        if has_its_size and np.allclose(frequencies(settings, pairs), seen, rtol=F32_ERROR, atol=0):
            return settings
    # A pair that stands still gets a factor that leaves it no measurable angle.
    factors = frequencies(fitted, pairs) / np.where(seen == 0, 1e-30, seen)
    return fitted | {"scaling": "divided", "factors": vectors.numbers(factors)}


def _candidates(own: Any, holder: dict[str, Any], turning: int) -> Iterator[Settings]:
    """The settings of every object in the config that has a `rope_theta`.

    `holder` is the nearest object around `own` that gives a context length, and `turning` counts the pairs that move.
    """
    if not isinstance(own, dict):
        return
    holder = own if "max_position_embeddings" in own else holder
    for each in own.values():
        yield from _candidates(each, holder, turning)
    if not isinstance(own.get("rope_theta"), int | float):
        return
    longest = holder.get("max_position_embeddings") or 1
    context = own.get("original_max_position_embeddings") or longest
    settings: Settings = {"theta": float(own["rope_theta"]), "scaling": own.get("rope_type")}
    match settings["scaling"]:
        case "linear":
            yield settings | {"factor": own["factor"]}
        case "proportional":
            yield settings | {"factor": own.get("factor", 1.0), "pairs": turning}
        case "llama3":
            keys = ("factor", "low_freq_factor", "high_freq_factor")
            yield settings | {key: own[key] for key in keys} | {"original_context": context}
        case "yarn":
            blend = {"beta_slow": own.get("beta_slow") or 1.0, "beta_fast": own.get("beta_fast") or 32.0}
            blend |= {"original_context": context, "truncate": bool(own.get("truncate", True))}
            yield settings | {"factor": own.get("factor") or longest / context} | blend
        case "longrope":
            factors = {
                "factors": vectors.numbers(own["short_factor"]),
                "long_factors": vectors.numbers(own["long_factor"]),
            }
            yield settings | factors | {"scaling": "divided", "long_from": context}
    yield settings | {"scaling": "default"}
