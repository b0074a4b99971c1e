"""Runs an exported decoder in ONNX Runtime, and records the output of every node."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import FLOATS, stored
from layerdiff._rows import NONE
from layerdiff._sink import Names
from layerdiff._writer import Writer

# The program knows by this name that most tensors are steps within an op, in whatever shape the export gave them.
ENGINE = "onnxruntime"
PAST, PRESENT = "past_key_values.", "present."
TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}


class _NodeWriter(Writer):
    def node(self, name: str, values: object) -> None:
        """Keeps the shape, since only a comparison of the steps shows which axis counts the tokens."""
        if isinstance(values, np.ndarray) and values.dtype.name in FLOATS and values.size and self.selects(name):
            if values.ndim > 2 and values.shape[-2] == self.tokens and NONE in self.positions:
                # A padding row sees no key, so a softmax may give it NaN.
                values = np.where(np.array(self.positions)[:, None] == NONE, np.nan_to_num(values), values)
            self._write(name, stored(values))


def _computed(graph: Any) -> list[str]:
    """The outputs of the nodes that depend on an input. The others are weights and constants."""
    inputs = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    computed: dict[str, None] = {}
    for node in graph.node:
        # A branch or a loop may read any earlier tensor.
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        if has_body or any(name in inputs or name in computed for name in node.input):
            computed |= dict.fromkeys(filter(None, node.output))
    return list(computed)


def _session(path: Path, providers: Sequence[Any]) -> Any:
    """A session in which the output of every node is an output of the model."""
    try:
        import onnx
        import onnxruntime
    except ImportError as error:
        raise RuntimeError(f"recording {path} needs onnx and onnxruntime ({error}); install them") from error
    model = onnx.load(path, load_external_data=False)
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in _computed(model.graph) if name not in known)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)


def _empty_cache(wanted: Any, sequences: int, head_dim: int | None) -> NDArray[Any]:
    """`[sequences, heads, 0, head]`, for the first step."""
    heads, head = (wanted.shape[1], wanted.shape[3]) if len(wanted.shape) == 4 else (None, None)
    head = head if isinstance(head, int) else head_dim
    if not isinstance(heads, int) or head is None:
        raise ValueError(
            f"the input {wanted.name} has shape {wanted.shape}; a cache must be [batch, heads, positions, head] with a "
            "fixed number of heads, and head_dim gives the head if the model leaves that open"
        )
    return np.zeros((sequences, heads, 0, head))


def _feed(session: Any, known: dict[str, Any], last: dict[str, Any], head_dim: int | None) -> dict[str, NDArray[Any]]:
    """The inputs of a step of which these are `known`, after one that gave the outputs `last`."""
    feed = {}
    for wanted in session.get_inputs():
        present = wanted.name.replace(PAST, PRESENT)
        is_cache = wanted.name.startswith(PAST) and (not last or present in last)
        if wanted.type not in TYPES or not (is_cache or wanted.name in known):
            raise ValueError(
                f"cannot feed the input {wanted.name}, a {wanted.type}; run the session yourself, and save its outputs "
                "with numpy.savez"
            )
        if is_cache:
            known[wanted.name] = last[present] if last else _empty_cache(wanted, len(known["input_ids"]), head_dim)
        feed[wanted.name] = np.asarray(known[wanted.name], TYPES[wanted.type])
    if last and not any(name.startswith(PAST) for name in feed):
        raise ValueError(f"the model has no inputs named {PAST}*, so it keeps no cache; record one step")
    return feed


def record_onnx(
    model: str | os.PathLike[str],
    steps: Iterable[Sequence[int] | Sequence[Sequence[int]]],
    path: str | os.PathLike[str],
    *,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    head_dim: int | None = None,
    allow: Names = (),
    only: Names = "*",
) -> None:
    """Feeds each list of tokens in turn through an ONNX decoder and its cache, and writes a trace of all its nodes.

        layerdiff.record_onnx("model.onnx", [[5, 6, 7], [8]], "run.safetensors")

    The model takes `input_ids`, and perhaps `attention_mask`, `position_ids` and caches named `past_key_values.*`,
    which it returns as `present.*`. `head_dim` is the last axis of those, if the model leaves it open. `providers`
    goes to ONNX Runtime, and the other options are those of `Writer`.

    For a batch, each step has a list for each sequence. Those of the first may differ in length, and are padded on the
    left. Each sequence's part of a call becomes a step of the trace.
    """
    session = _session(Path(model).absolute(), providers)
    names, outputs = [output.name for output in session.get_outputs()], dict[str, Any]()
    with _NodeWriter(path, engine=ENGINE, allow=allow, only=only) as trace:
        mask = None
        for tokens in steps:
            lists: list[Any] = list(tokens) if len(tokens) and np.ndim(tokens[0]) else [tokens]
            width = max(map(len, lists))
            ids = np.array([[0] * (width - len(own)) + [*own] for own in lists])
            is_token = np.arange(width) >= np.array([[width - len(own)] for own in lists])
            if not is_token.any(1).all() or mask is not None and (len(lists) != len(mask) or not is_token.all()):
                raise ValueError("each step needs tokens for the same sequences, and after the first as many for each")
            mask = is_token if mask is None else np.hstack([mask, is_token])
            positions = mask.cumsum(1)[:, -width:] - 1
            known = {"input_ids": ids, "position_ids": positions.clip(0), "attention_mask": mask}
            outputs = dict(zip(names, session.run(names, _feed(session, known, outputs, head_dim)), strict=True))
            if not mask.all() and "position_ids" not in {each.name for each in session.get_inputs()}:
                trace.unmodelled.append("the model was given padding, and takes no position_ids")
            for index, own in enumerate(ids):
                trace.step(own, positions=positions[index], sequences=[index] * width)
                for name, values in outputs.items():
                    has_batch = isinstance(values, np.ndarray) and values.ndim > 0 and len(values) % len(ids) == 0
                    trace.node(name, np.split(values, len(ids))[index] if has_batch else values)
