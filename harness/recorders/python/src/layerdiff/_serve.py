"""The engine's side of the protocol: a line of JSON in, a line of JSON and the taps' bytes out."""

import json
import os
import sys
import traceback
from collections.abc import Iterable
from itertools import islice
from typing import Any

from layerdiff._arrays import Stored
from layerdiff._engine import Append, BatchStep, Engine, NotReady, Step, Unsupported
from layerdiff._model_engine import ModelEngine
from layerdiff._sink import Names, listed

PROTOCOL = 1

Reply = tuple[dict[str, Any], list[Stored]]


def serve(engine: Any, *, only: Names = "*", layers: Iterable[int] | None = None) -> None:
    """Answers `layerdiff bisect --engine` or `layerdiff check --engine` until it is done.

        layerdiff.serve(AutoModelForCausalLM.from_pretrained("./checkpoint"))

    `engine` is a transformers model, an mlx-lm model or an `Engine`. `only` and `layers` choose taps as they do for
    `Writer`. From here on, all that Python or a native library prints goes to stderr.
    """
    if os.isatty(0):
        sys.exit("this is an engine for layerdiff to drive: layerdiff bisect width --engine 'THIS COMMAND'")
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with requests, replies, open(os.devnull, "rb") as nothing:
        # Nothing that the engine starts may read a request.
        os.dup2(nothing.fileno(), 0)
        sys.stdout = sys.stderr
        served = engine if isinstance(engine, Engine) else ModelEngine(engine)
        wanted = {"only": listed(only), "layers": layers and [*layers]}
        # What was printed before may lack its newline.
        replies.write(b"\n")
        for line in requests:
            header, taps = _guarded(served, json.loads(line), wanted)
            replies.write(json.dumps(header).encode() + b"\n")
            replies.writelines(tap.values.tobytes() for tap in taps)
            replies.flush()


def _guarded(engine: Engine, request: dict[str, Any], wanted: dict[str, Any]) -> Reply:
    try:
        if request["op"] == "step":
            step = Step(request["tokens"], request["start"], request["path"], request["taps"], **wanted)
            return _taps(step, engine.step(step))
        if request["op"] == "batch":
            batch = BatchStep(_appends(request), **wanted)
            return _taps(batch, engine.batch(batch))
        return _answer(engine, request), []
    except Unsupported:
        return {"unsupported": True}, []
    except NotReady:
        return {"not_ready": True}, []
    except Exception as error:
        if request["op"] == "hello":
            raise  # Any other first line would be skipped as a library's chatter.
        traceback.print_exc()
        sys.stderr.flush()
        return {"error": f"{type(error).__name__}: {error}"}, []


def _appends(request: dict[str, Any]) -> list[Append]:
    rest = iter(request["tokens"])
    return [
        Append(each["slot"], each["start"], [*islice(rest, each["length"])], each.get("from", each["slot"]))
        for each in request["sequences"]
    ]


def _taps(step: Step, logits: Any) -> Reply:
    step.tap("logits", logits)
    listed = [{"name": name, "dtype": tap.dtype.lower(), "shape": tap.values.shape} for name, tap in step.taps.items()]
    return {"taps": listed}, list(step.taps.values())


def _answer(engine: Engine, request: dict[str, Any]) -> dict[str, Any]:
    match request["op"]:
        case "hello":
            return {
                "protocol": PROTOCOL,
                "name": engine.name,
                "vocabulary": int(engine.vocabulary),
                "precision": engine.precision,
                "window": engine.window,
                "slots": int(engine.slots),
                "allow": sorted(engine.allow),
                "actions": list(engine.actions),
            }
        case "reset":
            engine.reset()
        case "free":
            engine.free(request["slot"])
        case "snapshot":
            engine.snapshot()
        case "rollback":
            return {"position": int(engine.rollback(request["position"]))}
        case "action":
            engine.actions[request["name"]]()
        case "memory":
            return {"bytes": int(engine.memory())}
        case "draft":
            return {"tokens": [*map(int, engine.draft(request["tokens"], request["count"]))]}
        case "generate":
            return {"tokens": [*map(int, engine.generate(request["prompt"], request["count"]))]}
        case _:
            raise Unsupported
    return {}
