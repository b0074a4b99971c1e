"""The recorder for llama.cpp, and our reading of GGUF, against the real library in the folder LLAMA_PREFIX."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import gguf_models
import layerdiff
import llama_record
import numpy as np
import pytest
import tiny_models
import tiny_tokenizers
from gguf import GGMLQuantizationType as Type
from gguf_tensors import Layout
from program import PROGRAM, ROOT, STEPS, assert_clean, causes, faults, said, verify
from safetensors.numpy import load_file

PREFIX = Path(os.environ.get("LLAMA_PREFIX", ""))
FIXTURES = ROOT / "fixtures" / "gguf"
# From 32 tokens on, a build with BLAS multiplies in another way.
IDS = [",".join(map(str, step)) for step in [list(range(50, 90)), *STEPS[1:]]]
REARRANGED = ["llama", "qwen3next", "qwen35", "qwen35moe", "qwen3vlmoe", "gemma4_moe", "mistral3", "llama_fused"]

pytestmark = pytest.mark.skipif(
    "LLAMA_PREFIX" not in os.environ, reason="needs llama.cpp: install micromamba, or set LLAMA_PREFIX to its folder"
)


@pytest.fixture(scope="module")
def wide(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A model whose rows hold whole blocks of every type."""
    path = tmp_path_factory.mktemp("wide") / "wide.gguf"
    sizes = tiny_models.sizes(vocabulary=96, hidden=256, intermediate=512, heads=4, kv_heads=2)
    gguf_models.write("wide", gguf_models.case("llama", Type.F32, sizes), path)
    return path


def record(recorder: Path, model: Path, folder: Path, *options: str) -> Path:
    subprocess.run([recorder, model, folder / "run", *options, *IDS], check=True)
    return folder / "run.jsonl"


@pytest.mark.parametrize("options", ["", "--flash", "--f32-cache"])
@pytest.mark.parametrize("name", gguf_models.CASES)
def test_each_architecture_passes(recorder: Path, name: str, options: str, tmp_path: Path) -> None:
    model = min(path for path in FIXTURES.glob("*.gguf") if path.stem.split("-0")[0] == name)
    run = verify(model, record(recorder, model, tmp_path, *options.split()))
    assert_clean(run)
    assert run["judged"] >= 4 * 30


@pytest.mark.parametrize("name", REARRANGED)
def test_llama_cpp_and_transformers_agree_on_what_a_file_means(recorder: Path, name: str, tmp_path: Path) -> None:
    path, checkpoint, trace = tmp_path / "model.gguf", tmp_path / "checkpoint", tmp_path / "trace.safetensors"
    # In f32, llama.cpp rounds no activations.
    model = gguf_models.write(name, replace(gguf_models.CASES[name], matrices=Type.F32, others={}), path)
    layerdiff.record(getattr(model, "thinker", model), [[int(id) for id in step.split(",")] for step in IDS], trace)
    index = record(recorder, path, tmp_path, "--f32-cache")
    values, expected = np.fromfile(index.with_suffix(".bin"), np.float32), load_file(trace)
    assert {json.loads(line)["backend"] for line in index.read_text().splitlines()} == {"CPU"}
    heads = [node for node in map(json.loads, index.read_text().splitlines()) if node["name"] == "result_output"]
    assert len(heads) == len(IDS)
    for step, node in enumerate(heads):
        logits = expected[f"{step}/logits"].ravel()
        np.testing.assert_allclose(values[node["offset"] // 4 :][: len(logits)], logits, atol=2e-3)

    run = verify(path, trace)
    assert (run["verdict"], [tap for tap in run["unjudged"] if not tap.endswith("state")]) == ("pass", [])
    model.save_pretrained(checkpoint)
    report = json.loads(subprocess.check_output([PROGRAM, "weights", checkpoint, path, "--json"]))
    assert report["runs"][0]["unjudged"] == []
    assert report["runs"][0]["largest_noise"][0] < 1e-6


def scaled(name: str, folder: Path) -> Path:
    path, case = folder / "model.gguf", gguf_models.CASES[name]
    gguf_models.write(name, replace(case, layout=replace(case.layout, scales=True)), path)
    return path


@pytest.mark.parametrize("name", ["qwen3", "qwen35", "qwen3moe"])
def test_matrices_with_scales_are_judged(recorder: Path, name: str, tmp_path: Path) -> None:
    model = scaled(name, tmp_path)
    assert_clean(verify(model, record(recorder, model, tmp_path)))


@pytest.mark.parametrize("name", ["qwen2", "mistral3"])
def test_the_scales_that_b9222_leaves_out_are_named(recorder: Path, name: str, tmp_path: Path) -> None:
    model = scaled(name, tmp_path)
    run = verify(model, record(recorder, model, tmp_path))
    assert faults(run) == [f"model.layers.{i}.mlp.{part}_proj" for i in (0, 1) for part in ("gate", "up", "down")]
    assert causes(run).count("scale-skipped") == 6


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma3", "mistral3"])
def test_fused_attention_is_judged(recorder: Path, name: str, tmp_path: Path) -> None:
    path = tmp_path / "model.gguf"
    gguf_models.write(name, replace(gguf_models.CASES[name], layout=Layout(fuse_qkv=True)), path)
    assert_clean(verify(path, record(recorder, path, tmp_path)))


def test_yarn_attn_factor_changes_nothing(recorder: Path, tmp_path: Path) -> None:
    path, case = tmp_path / "model.gguf", gguf_models.CASES["qwen3"]
    yarn = gguf_models.rope("yarn", 800.0, factor=4.0, original_max_position_embeddings=64, attn_factor=0.878)
    gguf_models.write("qwen3", replace(case, model=replace(case.model, settings=case.model.settings | yarn)), path)
    assert "qwen3.rope.scaling.yarn_attn_factor" in gguf.GGUFReader(path).fields
    assert_clean(verify(path, record(recorder, path, tmp_path)))


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_a_gemma_of_27b_scales_its_scores_otherwise(recorder: Path, name: str, layers: int, tmp_path: Path) -> None:
    model, case = tmp_path / "deep.gguf", gguf_models.CASES[name]
    deep = replace(case.model, settings=case.model.settings | {"num_hidden_layers": layers})
    gguf_models.write(name, replace(case, model=deep), model)
    assert_clean(verify(model, record(recorder, model, tmp_path)))


@pytest.mark.parametrize(
    "kind", ["F32", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ3_S", "IQ4_NL", "IQ4_XS"]
)
def test_each_quantization_passes(recorder: Path, wide: Path, kind: str, tmp_path: Path) -> None:
    model = llama_record.quantize(PREFIX, wide, kind, tmp_path)
    assert_clean(verify(model, record(recorder, model, tmp_path, "--flash")))


@pytest.mark.parametrize("name", ["qwen3next", "qwen35"])
def test_a_hybrid_passes_in_k_quants(recorder: Path, name: str, tmp_path: Path) -> None:
    """Its q, k and v get another format than its z, and a block of `out_proj` holds four heads."""
    case, sizes = gguf_models.CASES[name], {"linear_num_value_heads": 8, "hidden_size": 256}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    case = replace(case, matrices=Type.F32, others={}, model=replace(case.model, settings=case.model.settings | sizes))
    gguf_models.write(name, case, tmp_path / "f32.gguf").save_pretrained(tmp_path / "checkpoint")
    model = llama_record.quantize(PREFIX, tmp_path / "f32.gguf", "Q3_K_M", tmp_path)
    kinds = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(model).tensors}
    assert (
        kinds["blk.0.attn_qkv.weight"] != kinds["blk.0.attn_gate.weight"] == kinds["blk.0.ssm_out.weight"] == Type.Q3_K
    )
    assert_clean(verify(model, record(recorder, model, tmp_path)))
    subprocess.run([PROGRAM, "weights", tmp_path / "checkpoint", model], check=True)


def test_the_missing_eps_of_ggml_l2_norm_is_named(recorder: Path, tmp_path: Path) -> None:
    model = Path(shutil.copy(FIXTURES / "qwen35.gguf", tmp_path))
    (convolution,) = (tensor for tensor in gguf.GGUFReader(model, "r+").tensors if "conv1d" in tensor.name)
    convolution.data[...] *= 0.1
    convolution.data.flush()
    run = verify(model, record(recorder, model, tmp_path))
    assert (faults(run), causes(run)) == (["model.layers.0.linear_attn.norm:in"], ["delta-no-eps"])


def test_one_percent_in_a_quantized_matmul_is_located(recorder: Path, wide: Path, tmp_path: Path) -> None:
    model = llama_record.quantize(PREFIX, wide, "Q4_0", tmp_path)
    index = record(recorder, model, tmp_path, "--flash")
    values = np.memmap(index.with_suffix(".bin"), np.float32, "r+")
    for node in map(json.loads, index.read_text().splitlines()):
        if node["name"] == "ffn_up-1":
            values[node["offset"] // 4 :][: np.prod(node["ne"])] *= 1.01
    values.flush()
    run = verify(model, index)
    assert faults(run)[0] == "model.layers.1.mlp.up_proj"
    assert "scaled" in causes(run)


def test_shards_of_llama_gguf_split_are_one_model(recorder: Path, wide: Path, tmp_path: Path) -> None:
    split = [str(PREFIX / "bin/llama-gguf-split"), "--no-tensor-first-split", "--split-max-tensors", "11"]
    subprocess.run([*split, str(wide), str(tmp_path / "part")], check=True, capture_output=True)
    assert_clean(verify(tmp_path / "part-00002-of-00003.gguf", record(recorder, wide, tmp_path)))


@pytest.mark.parametrize(
    "pre", ["sentencepiece", "gemma4", "gpt-2", "smollm", "llama-bpe", "tekken", "qwen2", "deepseek-r1-qwen", "qwen35"]
)
def test_prompts_get_the_ids_of_llama_tokenize(pre: str, tmp_path: Path, trace: Path) -> None:
    model, case = tmp_path / "model.gguf", gguf_models.case("llama", Type.F32, {"vocab_size": 420})
    save = tiny_tokenizers.save_metaspace if pre in ("sentencepiece", "gemma4") else tiny_tokenizers.save_unsplit
    gguf_models.write(pre, replace(case, model=replace(case.model, tokenizer=save)), model, pre)
    text = "\n".join([*tiny_tokenizers.TEXTS, *tiny_tokenizers.CORPUS, tiny_tokenizers.MIXED])
    tokenize = [str(PREFIX / "bin/llama-tokenize"), "-m", str(model), "--ids", "--log-disable", "--no-escape"]
    expected = json.loads(subprocess.check_output([*tokenize, "-p", text]))
    subprocess.run([PROGRAM, "record", model, "--backend", "cpu", "--prompt", text, "-o", trace], check=True)
    tensors = load_file(trace)
    steps = sum(key.endswith("/tokens") for key in tensors)
    assert [int(token) for step in range(steps) for token in tensors[f"{step}/tokens"]] == expected


@pytest.mark.parametrize(
    ("model", "out", "ids", "expected"),
    [
        ("qwen2.gguf", "run", "1,,2", "no list of ids"),
        ("qwen2.gguf", "run", "--flash", "no token ids"),
        ("qwen2.gguf", "run", "1,96", "has no token 96"),
        ("qwen2.gguf", "nowhere/run", "1", "cannot write"),
        ("qwen2.trace.safetensors", "run", "1", "cannot load"),
    ],
)
def test_bad_arguments_are_named(recorder: Path, model: str, out: str, ids: str, expected: str, tmp_path: Path) -> None:
    arguments = [recorder, FIXTURES / model, tmp_path / out]
    done = subprocess.run([*map(str, arguments), ids], capture_output=True, text=True, check=False)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert expected in done.stderr


# Three prompts, a round of decoding, a fork from the first, and a new request in the place of the second.
PARALLEL = ["5,6,7,8,9,10/11,12/13,14,15", "16/17/18", "3=0:4", "19//20/21,22", "1=1:0", "23/24,25,26/27/28"]
# These tokens have no short keys, which would show the eps that llama.cpp's delta rule lacks.
EQUAL = ["5,6,7/50,51,52", "16/17", "8,9/10,11"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("llama", PARALLEL),
        ("qwen3moe", [*PARALLEL, "--flash"]),
        ("gemma3", PARALLEL),
        ("llama", [*EQUAL, "--separate-caches"]),
        ("qwen35", EQUAL),
    ],
)
def test_parallel_sequences_pass(recorder: Path, name: str, arguments: list[str], tmp_path: Path) -> None:
    subprocess.run([recorder, FIXTURES / f"{name}.gguf", tmp_path / "run", *arguments], check=True)
    assert_clean(verify(FIXTURES / f"{name}.gguf", tmp_path / "run.jsonl"))


def test_a_cell_that_two_sequences_own_is_located_and_explained(recorder: Path, tmp_path: Path) -> None:
    """A library that is loaded first has `llama_decode` give sequence 1 the first cells of sequence 0 too."""
    (tmp_path / "leak.cpp").write_text("""
        #include <dlfcn.h>
        #include <llama.h>
        int32_t llama_decode(llama_context *context, llama_batch batch) {
            if (batch.pos[0] == 6) llama_memory_seq_cp(llama_get_memory(context), 0, 1, 0, 2);
            return reinterpret_cast<decltype(&llama_decode)>(dlsym(RTLD_NEXT, "llama_decode"))(context, batch);
        }""")
    library, model = tmp_path / "leak.so", FIXTURES / "llama.gguf"
    subprocess.run(["c++", "-shared", "-fPIC", f"-I{PREFIX}/include", tmp_path / "leak.cpp", "-o", library], check=True)
    subprocess.run([recorder, model, tmp_path / "run", *PARALLEL[:2]], check=True, env={"LD_PRELOAD": str(library)})
    run = verify(model, tmp_path / "run.jsonl", "--no-save")
    assert {(fault["op"], fault["step"], fault["sequence"]) for fault in run["faults"]} == {("attention", 1, 1)}
    assert "sequence 1 saw the keys of sequence 0" in said(run)


def test_a_step_that_llama_cpp_splits_is_refused(recorder: Path, tmp_path: Path) -> None:
    command = [recorder, FIXTURES / "qwen35.gguf", tmp_path / "run", "5,6,7/8"]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    assert (done.returncode, "llama.cpp split step 0" in done.stderr) == (2, True)
