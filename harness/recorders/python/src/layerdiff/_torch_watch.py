"""Records every call of a transformers model as a step."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layerdiff._arrays import stored
from layerdiff._calls import arguments, other_arrays, without_ids
from layerdiff._placing import BatchEntry, Placer
from layerdiff._rows import NONE, Batch
from layerdiff._taps import Taps
from layerdiff._torch_caches import Caches
from layerdiff._torch_calls import CACHES, POSITIONS, STATES, around_forward, is_transformers, lossy, read_masks
from layerdiff._torch_hooks import Events, declared, hooked
from layerdiff._torch_media import TOWER_ARGUMENTS, media_rows, text_model
from layerdiff._torch_paged import Requests
from layerdiff._writer import Writer

KNOWN = {"input_ids", "inputs_embeds", "attention_mask", "labels", "logits_to_keep", *POSITIONS, *STATES}
# These repeat what the position ids of packed requests say.
PACKING = ("cu_seq_lens", "seq_idx")


@contextmanager
def watching(given: Any, trace: Writer) -> Iterator[None]:
    model = getattr(given, "_orig_mod", given)
    holders = [module for module in model.modules() if is_transformers(module)]
    if not holders:
        raise TypeError(f"a {type(model).__name__} holds no transformers model, whose calls `watch` reads; use `hooks`")
    watch = _Watch(holders[0], trace)
    prefix = next(path for path, module in model.named_modules() if module is holders[0])
    compiled = [each for each in given.modules() if _is_compiled(each)]
    watch.is_compiled = bool(compiled)
    trace.allow |= declared(model)
    with ExitStack() as undo:
        if compiled:
            # Code that was compiled without the hooks would never call them, nor that with them stop.
            torch.compiler.reset()
            undo.callback(torch.compiler.reset)
        undo.enter_context(watch.caches.following())
        undo.enter_context(watch.requests.following())
        undo.enter_context(hooked(holders[0] if prefix else model, watch.emit, watch.is_text))
        wanted = [each for each in holders if watch.text is None or watch.text in each.modules()]
        undo.enter_context(around_forward([*wanted, *([given] if given is not model else [])], watch.around))
        undo.enter_context(around_forward([each for each in holders if each not in wanted], watch.around_tower))
        yield


def _is_compiled(module: Any) -> bool:
    """Whether `torch.compile` has been given the module or its `forward`, or its own `compile` has been called."""
    is_wrapped = hasattr(module.forward, "_torchdynamo_orig_callable")
    return is_wrapped or "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _copied(value: Any) -> Any:
    """Later ops may change a tensor in place."""
    if isinstance(value, tuple | list):
        return tuple(each.clone() if isinstance(each, torch.Tensor) else None for each in value)
    return value.clone() if isinstance(value, torch.Tensor) else value if isinstance(value, str | bool) else None


class _Watch:
    def __init__(self, model: Any, trace: Writer) -> None:
        self._model, self._trace = model, trace
        self._config = model.config.get_text_config()
        self._layers = getattr(self._config, "num_hidden_layers", None)
        self._placer = Placer(trace.rows, trace.unmodelled)
        self.text, self.is_text = text_model(model)
        self.caches, self.requests = Caches(), Requests(trace.rows)
        self.is_compiled = False
        self._events: Events | None = None
        self._is_running = self._has_given_rows = False
        self._grids: Any = None
        # Compiled code cannot write a file, so it returns its tensors through this list.
        self._deferred: list[tuple[Any, ...]] = []
        kinds = {type(module).__name__ for module in model.modules()}
        self._counts_slots = any("Rotary" in kind for kind in kinds)
        self._counts_slots &= not any(hasattr(module, "get_rope_index") for module in model.modules())

    def emit(self, *event: Any) -> None:
        if self._events is not None and (self.is_compiled or torch.compiler.is_compiling()):
            self._deferred.append(tuple(_copied(value) for value in event))
        elif self._events is not None:
            self._events.take(*event)

    def around(self, module: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_running:
            return self._record(module, forward, args, kwargs)
        if module is self.text and self._has_given_rows and kwargs.get("inputs_embeds") is not None:
            self.emit("keep", "inputs_embeds", kwargs["inputs_embeds"])
        return forward(*args, **kwargs)

    def around_tower(self, _: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._grids = kwargs.get("grid_thw", self._grids)
        return forward(*args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _record(self, module: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._begin(getattr(module, "_orig_mod", module), args, kwargs)
        self._is_running = True
        try:
            result = forward(*args, **kwargs)
            if step is not None:
                self._end(*step, result)
            return result
        finally:
            self._is_running, self._events = False, None
            self._deferred.clear()

    @torch.compiler.disable
    def _begin(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Taps, Any, list[BatchEntry]] | None:
        """Starts the step of a call, unless that computes nothing which the model should."""
        named = arguments(type(module).forward.__get__(module), args, kwargs)
        cache = next((named[name] for name in (*CACHES, *STATES) if name in named), None)
        is_paged = "Paged" in type(cache).__name__
        # A model may draft for itself with its first layers, and continuous batching probes it with a dummy cache.
        is_draft = getattr(self._config, "num_hidden_layers", None) != self._layers
        has_no_text = named.keys().isdisjoint(("input_ids", "inputs_embeds"))
        if is_draft or has_no_text or "Dummy" in type(cache).__name__ or is_paged and self.requests.is_warm_up:
            return None
        batch, entries = self._batch(module, named), []
        if is_paged:
            self.requests.place(batch.ids.ravel().tolist())
        else:
            entries = self._place(batch, named, cache)
            self._trace.unmodelled += lossy(self._model, cache, len(entries[0].slots))
        if is_paged or "Static" in type(cache).__name__:
            # MLA expands the whole cache in each step, and in these the step's tokens are not the last of that.
            names = (path for path, _ in self._model.named_modules() if path.endswith(".kv_b_proj"))
            self._trace.widths |= {path + end: 0 for path in names for end in ("", ":in")}
        self._trace.begin(batch)
        self._has_given_rows = bool(batch.columns["given"].any())
        taps = Taps(self._trace, batch)
        self._events = Events(taps)
        taps.keep("inputs_embeds", named.get("inputs_embeds") if self.text in (None, module) else None)
        return taps, None if is_paged else cache, entries

    @torch.compiler.disable
    def _end(self, taps: Taps, cache: Any, entries: list[BatchEntry], result: Any) -> None:
        events = Events(taps)
        for event in self._deferred:
            events.take(*event)
        taps.keep("logits", getattr(result, "logits", None))
        returned = (
            getattr(result, name, None) for name in (*CACHES, *STATES) if name in getattr(result, "keys", tuple)()
        )
        cache = next(returned, cache)
        if entries and hasattr(cache, "__dict__"):
            self.caches.remember(cache, [entry.slots for entry in entries], taps.width)

    def _batch(self, module: Any, named: dict[str, Any]) -> Batch:
        """The tokens of a call, and which of them have their embeddings given."""
        embeddings, unmodelled = named.get("inputs_embeds"), self._trace.unmodelled
        ids = (
            stored(named["input_ids"]).values
            if "input_ids" in named
            else np.zeros(named["inputs_embeds"].shape[:2], np.int64)
        )
        config = getattr(module.config, "thinker_config", module.config)
        columns = media_rows(config, ids, named, self._grids, unmodelled)
        if embeddings is not None:
            if self.text is not None and not columns["given"].any():
                unmodelled.append("the model was given inputs_embeds, which do not say where an image lies")
            columns["given"][:] = True
            unmodelled += without_ids(self._model)
        # Tables that each layer looks a token up in take this one in the place of an image's.
        ids = np.where(
            columns["given"].reshape(ids.shape), max(getattr(self._config, "pad_token_id", None) or 0, 0), ids
        )
        kept, width = named.get("logits_to_keep", 0), ids.shape[1]
        picked = (
            stored(kept).values.tolist() if isinstance(kept, torch.Tensor) else range(width)[-kept:] if kept else None
        )
        return Batch(ids, picked and [at % width for at in picked], columns)

    def _place(self, batch: Batch, named: dict[str, Any], cache: Any) -> list[BatchEntry]:
        """Adds the rows of a call that takes any cache but a paged one."""
        (sequences, width), unmodelled = batch.ids.shape, self._trace.unmodelled
        extras = (*PACKING, *(TOWER_ARGUMENTS if self.text is not None else ()))
        known = {name for name in named if any(part in name for part in extras)}
        known |= {name for name, value in named.items() if name.endswith("token_type_ids") and not value.any()}
        unmodelled += other_arrays(named, KNOWN | known)
        masks = read_masks(named.get("attention_mask"), self._config, unmodelled)
        if any(mask.ndim == 4 and (mask != mask[:, :1]).any() for mask, _ in masks):
            unmodelled.append("the model was given an attention mask that differs between its heads")
        held = self.caches.slots(cache)
        told = self._told(named, len(held[0]), batch.ids.shape)
        in_image = (batch.columns["image_cells"][:, 0] != NONE).reshape(sequences, width)
        entries = []
        for index in range(sequences):
            own = [(mask[index % len(mask)], window) for mask, window in masks]
            own = [(mask[0] if mask.ndim == 3 else mask, window) for mask, window in own]
            positions = None if told is None else told[index].tolist()
            entries.append(BatchEntry(list(held[index % len(held)]), width, own, positions, in_image[index].tolist()))
            self._placer.place(entries[-1])
        batch.columns["rope_offsets"] = np.concatenate([entry.rope_offsets for entry in entries])
        batch.columns["ignores_window"] = np.concatenate([entry.ignores_window for entry in entries])
        unmodelled += self._beyond_attention(batch, entries, is_told=told is not None)
        return entries

    def _told(self, named: dict[str, Any], cached: int, shape: tuple[int, ...]) -> NDArray[Any] | None:
        """The position that each token is given. M-RoPE has several rows of them, of which the first counts text."""
        given = next((stored(named[name]).values for name in POSITIONS if name in named), None)
        if "position_ids" not in named and not self._counts_slots:
            return None
        given = np.arange(cached, cached + shape[1]) if given is None else given
        return np.broadcast_to(given[0] if given.ndim == 3 else given, shape)

    def _beyond_attention(self, batch: Batch, entries: list[BatchEntry], *, is_told: bool) -> Iterator[str]:
        """What goes by a token's slot in this model, and so not by the history that the mask gives it."""
        rows, kinds = self._trace.rows, set(getattr(self._config, "layer_types", None) or ())
        new = [
            (slot, entry)
            for entry in entries
            for slot in range(len(entry.slots))[-entry.width :]
            if entry.slots[slot] >= 0
        ]
        is_shifted = any(rows.positions[entry.slots[slot]] != slot for slot, entry in new)
        has_holes = any(rows.parents[entry.slots[slot]] not in (NONE, entry.slots[slot - 1]) for slot, entry in new)
        has_own_mask = any(mask.ndim == 2 for entry in entries for mask, _ in entry.masks)
        has_window = getattr(self._config, "sliding_window", None) and kinds != {"full_attention"}
        is_recurrent = getattr(self._model, "_is_stateful", False) or any(
            "attention" not in kind or "linear" in kind for kind in kinds
        )
        if has_holes and (is_recurrent or has_window and not has_own_mask):
            yield "a sequence had padding or other tokens in its midst, which a window or a recurrent layer counts"
        takes_positions = "position_ids" in inspect.signature(type(self._model).forward).parameters
        if is_shifted and takes_positions and not is_told and not batch.columns["given"].any():
            yield "the model was given padding or packed requests without position_ids; pass those"
        if batch.columns["rope_offsets"].any() and not any(
            "Rotary" in type(each).__name__ for each in self._model.modules()
        ):
            yield "a sequence's position ids do not start at 0, in a model without RoPE"
        if is_shifted and getattr(self._config, "index_topk", None):
            yield "an indexer chose slots of the cache, which padding has moved away from the positions"
