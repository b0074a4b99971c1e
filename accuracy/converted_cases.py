"""Cases from MLX and llama.cpp, which run conversions of the checkpoint."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import gguf_models
import gguf_tensors
import llama_record
import rows
import tiny_models
from mlx_lm.convert import convert
from mlx_lm.utils import load_model
from score import Case
from transformers_cases import ALL_TAPS, Setting, load, verify

MLX_FORMATS: dict[str, dict[str, Any]] = {
    "4 bits": {"q_bits": 4},
    "8 bits": {"q_bits": 8},
    "3 and 6 bits": {"quant_predicate": "mixed_3_6", "q_group_size": 64},
    "mxfp4": {"q_mode": "mxfp4"},
    "nvfp4": {"q_mode": "nvfp4"},
}
GGML_TYPES = ["F16", "Q8_0", "Q4_0", "Q4_K_M"]


def mlx(setting: Setting) -> Iterator[Case]:
    def recorded(folder: Path) -> list[str | Path]:
        return verify(folder, setting.record(load_model(folder)[0], "run", only=ALL_TAPS))

    # mlx-lm does not read `rope_parameters`, where transformers 5 saves theta, and takes a default.
    tap = "model.layers.0.self_attn.q_rope"
    yield Case(rows.MISREAD, "bf16", "mlx-lm", recorded(setting.cut), tap, is_in_every_layer=True)

    source = Path(shutil.copytree(setting.cut, setting.work / "respelled"))
    tiny_models.respell(source / "config.json")
    yield Case(rows.MLX, "bf16", "unquantized", recorded(source))
    for name, options in MLX_FORMATS.items():
        with redirect_stdout(sys.stderr):
            convert(str(source), str(setting.work / name), quantize=True, **options)
        yield Case(rows.MLX, "bf16", name, recorded(setting.work / name))


def write_gguf(checkpoint: Path, path: Path) -> Path:
    model, out = load(checkpoint, "f32"), gguf.GGUFWriter(path, "llama")
    gguf_models.add_settings(out, model.config.to_dict())
    gguf_models.add_rope(out, model)
    out.add_tokenizer_model("none")
    gguf_tensors.add(out, model, gguf.GGMLQuantizationType.F32, {}, gguf_tensors.Layout())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def ggufs(setting: Setting, llama_prefix: Path | None) -> Iterator[Case]:
    trace = setting.record(load(setting.cut, "f32"), "run")
    # This converter forgets to reorder the rows of q and k for llama.cpp's RoPE.
    with patch.object(gguf_tensors, "move", lambda name, values, *_: {name: values}):
        unordered = write_gguf(setting.cut, setting.work / "unordered.gguf")
    tap = "model.layers.0.self_attn.q_proj"
    yield Case(rows.MISREAD, "f32", "GGUF", verify(unordered, trace), tap, is_in_every_layer=True)

    converted = write_gguf(setting.cut, setting.work / "converted.gguf")
    yield Case(rows.GGUF, "f32", "GGUF", verify(converted, trace))
    if llama_prefix is None:
        print("llama.cpp is left out; install micromamba, or set LLAMA_PREFIX to its folder", file=sys.stderr)
        return

    recorder, run = llama_record.build(llama_prefix, setting.work), setting.work / "llama"
    ids = [",".join(map(str, step)) for step in setting.steps]
    for kind in GGML_TYPES:
        model = llama_record.quantize(llama_prefix, converted, kind, setting.work)
        for options in ([], ["--flash"]):
            subprocess.run([str(recorder), str(model), str(run), *options, *ids], check=True)
            yield Case(rows.LLAMA_CPP, "f32", " ".join([kind, *options]), verify(model, run.with_suffix(".jsonl")))
