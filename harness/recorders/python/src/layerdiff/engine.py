"""Serves a checkpoint: layerdiff bisect width --engine 'python -m layerdiff.engine MODEL'"""

import argparse
from typing import Any

from layerdiff import ModelEngine, serve
from layerdiff._versions import version_of

TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def _load_transformers(name: str, dtype: str | None, device: str) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    option = "dtype" if version_of("transformers") >= (4, 56) else "torch_dtype"
    return transformers.AutoModelForCausalLM.from_pretrained(name, **{option: dtype or "auto"}).to(device)


def _load_mlx(name: str, dtype: str | None) -> Any:
    from pathlib import Path

    import mlx.core as mx
    from mlx_lm.utils import load, load_model

    # `load` insists on a tokenizer.
    model = load_model(Path(name))[0] if Path(name).is_dir() else load(name)[0]
    if dtype:
        model.set_dtype(getattr(mx, dtype))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m layerdiff.engine", description=__doc__)
    parser.add_argument("model", help="a checkpoint folder or a Hugging Face id")
    parser.add_argument("--mlx", action="store_true", help="run it in mlx-lm, and not in transformers")
    parser.add_argument("--dtype", choices=TYPES, help="the type to compute in [default: the checkpoint's]")
    parser.add_argument("--device", default="cpu", help="torch's device [default: cpu]")
    parser.add_argument("--draft-model", metavar="MODEL", help="have the library's own loop speculate with it")
    options = parser.parse_args()

    def load(name: str) -> Any:
        dtype = TYPES.get(options.dtype)
        return _load_mlx(name, dtype) if options.mlx else _load_transformers(name, dtype, options.device)

    serve(ModelEngine(load(options.model), load(options.draft_model) if options.draft_model else None))


if __name__ == "__main__":
    main()
