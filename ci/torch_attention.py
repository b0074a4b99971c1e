"""Records healthy runs of a checkpoint with each of torch's attention kernels in each type, which must all verify."""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import layerdiff
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

KERNELS = {
    "flash": [SDPBackend.FLASH_ATTENTION],
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    # On a GPU, neither of those takes f32.
    "others": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}
TYPES = ["float32", "float16", "bfloat16"]
# The prefill is longer than a tile of any of the kernels.
WIDTHS = [200] + [1] * 8


def has_kernel(device: str, dtype: str) -> bool:
    """Whether one of the kernels that are allowed at present takes this type."""
    heads = torch.ones(1, 2, 64, 64, dtype=getattr(torch, dtype), device=device)
    try:
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    except RuntimeError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="layerdiff")
    parser.add_argument("model", help="the checkpoint's folder")
    parser.add_argument("device", help="cuda or cpu")
    arguments = parser.parse_args()

    def passes(trace: Path) -> bool:
        command = [arguments.program, "verify", arguments.model, trace, "--no-drift", "--no-save"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        print(f"{trace.stem}: {done.stdout}{done.stderr}", flush=True)
        return done.returncode == 0

    torch.manual_seed(0)
    verdicts = {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        for dtype in TYPES:
            model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, attn_implementation="sdpa")
            model = model.to(arguments.device).eval()
            steps = [step.tolist() for step in torch.randint(model.config.vocab_size, (sum(WIDTHS),)).split(WIDTHS)]
            for name, kernels in KERNELS.items():
                trace = Path(folder, f"{name}-{dtype}.safetensors")
                with sdpa_kernel(kernels):
                    if not has_kernel(arguments.device, dtype):
                        print(f"{trace.stem}: not run, as torch has no such kernel on {arguments.device}")
                        continue
                    layerdiff.record(model, steps, trace)
                verdicts[trace.stem] = pool.submit(passes, trace)
    failed = [name for name, verdict in verdicts.items() if not verdict.result()]
    if failed or not any(name.startswith("flash") for name in verdicts):
        sys.exit(f"these did not pass: {', '.join(failed) or 'flash attention never ran'}")
    print(f"these passed: {', '.join(verdicts)}")


if __name__ == "__main__":
    main()
