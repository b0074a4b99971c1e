"""What people run in place of layerdiff, in torch. Each command prints one JSON object, and times no import."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from random_model import MODELS
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

PREFILL, DECODE = 128, 16
SIZES = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 8192, "head_dim": 64}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES: dict[str, dict[str, int]] = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384},
    "qwen3_5_text": {"linear_num_key_heads": 8, "linear_num_value_heads": 16},
    "olmo2": {},
}
Taps = dict[str, torch.Tensor]


def load(name: str, dtype: str, device: str = "cpu") -> Any:
    """A checkpoint, or random weights with the sizes of one of `MODELS`."""
    if name not in MODELS:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name]()[0]), dtype=dtype).eval()


def median_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(3))


def hook(modules: Iterable[tuple[str, torch.nn.Module]], taps: Taps, with_inputs: bool) -> None:
    """Has each module copy its output to the host, and perhaps its first input."""

    def keep(path: str, _module: object, inputs: tuple[Any, ...], output: Any) -> None:
        for name, value in [(f"{path}:in", inputs[:1] if with_inputs else None), (path, output)]:
            tensor = value[0] if isinstance(value, tuple) and value else value
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                taps[name] = tensor[0].to("cpu", copy=True)

    for path, module in modules:
        module.register_forward_hook(partial(keep, path))


def feed(model: Any, steps: list[torch.Tensor], taps: Taps) -> Taps:
    """Gives what the hooks put in `taps`, for each step."""
    cache, trace = None, Taps()
    for step, tokens in enumerate(steps):
        cache = model(tokens[None], past_key_values=cache, use_cache=True).past_key_values
        trace |= {f"{step}/{name}": value for name, value in taps.items()}
    return trace


def seeded_steps(model: Any, widths: list[int]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return list(torch.randint(model.config.vocab_size, (sum(widths),)).to(model.device).split(widths))


def save(family: str, folder: str) -> dict[str, float]:
    """Writes a random model of one of `FAMILIES`, and counts the products with weights that a token takes."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder)
    share = config.num_experts_per_tok / config.num_experts if "num_experts" in FAMILIES[family] else 1
    matrices = [(name, each) for name, each in model.named_parameters() if each.dim() > 1 and "embed" not in name]
    return {"multiply-adds": sum(each.numel() * (share if ".experts." in name else 1) for name, each in matrices)}


def record(name: str, path: str, only: str, *widths: str) -> dict[str, float]:
    """Writes a bf16 trace for the others to judge."""
    import layerdiff

    model = load(name, "bfloat16")
    layerdiff.record(model, [step.tolist() for step in seeded_steps(model, list(map(int, widths)))], path, only=only)
    return {}


def recording(name: str, path: str) -> dict[str, float]:
    """The seconds of a run in bf16, on its own and with every tap written to a trace."""
    import layerdiff

    model = load(name, "bfloat16")
    steps = seeded_steps(model, [PREFILL] + [1] * DECODE)
    plain = partial(feed, model, steps, {})
    recorded = partial(layerdiff.record, model, [step.tolist() for step in steps], path)
    return {"plain": median_seconds(plain), "recorded": median_seconds(recorded)}


def hooks(name: str, path: str) -> dict[str, float]:
    """The usual check of a trace: rerun its tokens in f32 with hooks, and take the cosine of each tensor."""
    start = time.perf_counter()
    model, theirs = load(name, "float32"), load_file(path)
    count = sum(key.endswith("/tokens") for key in theirs)
    hook(model.named_modules(), taps := Taps(), with_inputs=True)
    ours = feed(model, [theirs[f"{step}/tokens"].long() for step in range(count)], taps)
    cosines = [torch.cosine_similarity(theirs[key].float(), ours[key]).min().item() for key in ours if key in theirs]
    return {"seconds": time.perf_counter() - start, "lowest cosine": min(cosines)}


def limit(name: str, tokens: str) -> dict[str, float]:
    """One f32 matmul for each weight, and causal attention for each layer."""
    model, count = load(name, "float32"), int(tokens)
    config = model.config
    weights = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    inputs = {weight.shape[1]: torch.randn(count, weight.shape[1]) for weight in weights}
    heads = torch.randn(1, config.num_attention_heads, count, config.head_dim)

    def work() -> None:
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)
        for _ in range(config.num_hidden_layers):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    return {"seconds": median_seconds(work)}


def speed(name: str, dtype: str, device: str) -> dict[str, float]:
    """Tokens a second in decode."""
    model = load(name, dtype, device)
    steps = seeded_steps(model, [PREFILL] + [1] * DECODE)
    cache = model(steps[0][None], use_cache=True).past_key_values

    def decode() -> None:
        for tokens in steps[1:]:
            model(tokens[None], past_key_values=cache, use_cache=True)
        cache.crop(-DECODE)

    return {"decode": DECODE / median_seconds(decode)}


def main() -> None:
    commands: list[Callable[..., dict[str, float]]] = [save, record, recording, hooks, limit, speed]
    by_name = {command.__name__: command for command in commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=by_name)
    parser.add_argument("arguments", nargs="*")
    arguments = parser.parse_args()
    with torch.no_grad():
        print(json.dumps(by_name[arguments.command](*arguments.arguments)))


if __name__ == "__main__":
    main()
