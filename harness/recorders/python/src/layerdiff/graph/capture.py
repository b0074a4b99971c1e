"""Reads a graph off one forward pass, checks it against a second, and writes it as JSON."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from layerdiff._versions import MIN_TRANSFORMERS_FOR_GRAPHS, too_old
from layerdiff.graph import layout, ports, writing
from layerdiff.graph.check import forward, wrong_nodes
from layerdiff.graph.errors import CaptureError
from layerdiff.graph.evaluate import Run
from layerdiff.graph.functions import READERS, read_by_name
from layerdiff.graph.labels import Labels, TokenAxis
from layerdiff.graph.lengths import compared_settings
from layerdiff.graph.loading import load
from layerdiff.graph.lowering import lower
from layerdiff.graph.nodes import Builder, Node, ancestors
from layerdiff.graph.patterns import PATTERNS, positions
from layerdiff.graph.taps import Naming
from layerdiff.graph.tracer import Tracer
from layerdiff.graph.weights import StoredTensor, Weight

#: The graph is read at a prime number of tokens from this one on, and checked at one that is among the next `PRIMES`.
MIN_TOKENS = 11
PRIMES = 7
REMEDY = "check that it loads there, or compare two of its runs with `layerdiff diff`"
DIFFERS = "arithmetic that was read otherwise than the model's own code computes it"


@dataclass(frozen=True)
class Graph:
    """The text of a graph file, and the reason of each gap in it by the gap's name."""

    text: str
    gaps: dict[str, str]


def capture(model: str, *, trust_remote_code: bool = False) -> Graph:
    """The graph of a checkpoint folder or a Hugging Face id. It reads the config and no weight.

    A checkpoint's own code runs only with `trust_remote_code`. It raises `CaptureError` if there can be no graph.
    """
    try:
        return _best(*load(model, trust_remote_code=trust_remote_code))
    except CaptureError:
        raise
    except Exception as error:  # A config or a family's code may fail in any way.
        cause = f"{type(error).__name__}: {error}"
        remedy = too_old("transformers", MIN_TRANSFORMERS_FOR_GRAPHS) or REMEDY
        raise CaptureError(f"transformers could not run {model} without its weights ({cause}); {remedy}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Hides what transformers says about weights and kernels, none of which are real here."""
    log = transformers.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()


def _best(model: Any, settings: dict[str, Any]) -> Graph:
    """The graph at the first pair of lengths, or at a second pair if that gives fewer gaps."""
    sizes = {size for each in (*model.parameters(), *model.buffers()) for size in each.shape}
    sizes |= {each for each in model.config.get_text_config().to_dict().values() if isinstance(each, int)}
    lengths = list(itertools.islice(_primes(MIN_TOKENS, sizes), PRIMES))
    graph = _capture(model, settings, lengths[0], lengths[-1])
    if not graph.gaps:
        return graph
    # A size that the model works out may happen to be a multiple of the number of tokens.
    return min(graph, _capture(model, settings, lengths[1], lengths[-2]), key=lambda each: len(each.gaps))


def _capture(model: Any, settings: dict[str, Any], read_tokens: int, check_tokens: int) -> Graph:
    try:
        graph, taps = _read(model, read_tokens, READERS)
    except RuntimeError:
        # The model uses one of these functions in a way that its reader does not fit, so they all become gaps.
        graph, taps = _read(model, read_tokens, ())
    lower(graph, [*taps.values()])
    ports.turn_pairs_in_place([*taps.values()])
    _check(model, graph, taps, min([check_tokens, *graph.limits]))

    tensors = {path: [*each.tensors()] for path, each in model.state_dict().items() if isinstance(each, Weight)}
    blocks = layout.blocks(taps, _layers(model), ports.Ports(tensors))
    nodes = [node for block in blocks for node in block.nodes]
    tables = [node["weight"] for node in nodes if node.op == "embed"]
    header = {
        "family": model.config.model_type,
        "source": f"transformers {transformers.__version__}",
        **settings,
        "vocabulary": min((table.outputs for table in tables), default=_vocabulary(model)),
        **({"positions": min(graph.limits)} if graph.limits else {}),
        "unused": _unused(itertools.chain(*tensors.values()), nodes),
    }
    return Graph(writing.text(header, blocks), {node.names[0]: node["reason"] for node in nodes if node.op == "gap"})


def _vocabulary(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def _layers(model: torch.nn.Module) -> set[str]:
    """The paths of the modules that are in a list, and have modules of their own."""
    lists = ((path, module) for path, module in model.named_modules() if isinstance(module, torch.nn.ModuleList))
    return {f"{path}.{name}" for path, module in lists for name, each in module.named_children() if [*each.children()]}


def _unused(stored: Iterable[StoredTensor], nodes: list[Node]) -> list[str]:
    used = {tensor.name for node in nodes for tensor in writing.tensors(node)}
    return sorted({tensor.name for tensor in stored} - used)


def _primes(least: int, sizes: set[int]) -> Iterator[int]:
    """The primes from `least` on that divide none of the model's sizes."""
    primes = (number for number in itertools.count(least) if all(number % each for each in range(2, number)))
    return (prime for prime in primes if all(size % prime for size in sizes if size))


def _read(model: Any, count: int, functions: Collection[str]) -> tuple[Builder, dict[str, Node]]:
    """The graph of a pass over `count` tokens, and the node of each tap. The `functions` are read by their names."""
    graph, vocabulary = Builder(model.config.to_dict(), PATTERNS), _vocabulary(model)
    tracer, tokens = Tracer(Labels(graph, count)), torch.arange(count) + vocabulary // 2
    tracer.labels.define(tokens, positions.tokens(graph, torch.arange(vocabulary).double()), TokenAxis(1, count))
    naming = Naming(tracer)
    # This way of running the experts has no loop over those that were chosen. The check takes the family's own.
    model.set_experts_implementation("batched_mm" if model._can_set_experts_implementation() else "eager")
    with read_by_name(model, tracer, functions), compared_settings(model, count, graph.limits), tracer:
        forward(model, tokens, naming)
    model.set_experts_implementation("eager")
    if "logits" not in naming.nodes:
        raise CaptureError(f"{model.config.model_type} gives no logits for each token")
    return graph, naming.nodes


def _check(model: Any, graph: Builder, taps: dict[str, Node], count: int) -> None:
    """Makes a gap of each tap that the model does not bear out on `count` tokens."""
    # The special tokens lie at the ends of a vocabulary, and the graph was read on those after its middle.
    vocabulary = _vocabulary(model)
    tokens = torch.randint(vocabulary // 4, vocabulary // 2, (count,), generator=torch.Generator().manual_seed(0))
    for node in wrong_nodes(model, taps, Run(tokens, torch.arange(count))):
        node.op, node.inputs, node.fields = "gap", (), {"reason": DIFFERS}
    _check_long_rope(model, graph, taps, tokens)


def _check_long_rope(model: Any, graph: Builder, taps: dict[str, Node], tokens: torch.Tensor) -> None:
    """LongRoPE's second factors come from the config, and no short run uses them."""
    ropes = [node for node in ancestors([*taps.values()]) if "long_from" in node.fields]
    if not ropes:
        return
    start = max(node["long_from"] for node in ropes)
    if wrong_nodes(model, taps, Run(tokens, start + torch.arange(len(tokens)))):
        graph.limits.update(node["long_from"] for node in ropes)
    else:
        graph.limits.difference_update(node["long_from"] for node in ropes)
