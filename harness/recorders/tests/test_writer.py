"""The plain writer, read back with the safetensors library."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import pytest
import torch
from layerdiff import Writer
from program import MODELS, assert_clean, faults, verify
from safetensors import safe_open
from safetensors.torch import load_file

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4) - 5.5


def test_importing_loads_no_framework() -> None:
    code = "import sys, layerdiff; sys.exit(bool({'torch', 'mlx', 'transformers'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_arrays_keep_their_type_and_order(trace: Path, dtype: str) -> None:
    expected = torch.tensor(VALUES, dtype=getattr(torch, dtype), requires_grad=True).T
    arrays: dict[str, Any] = {"torch": expected, "mlx": mx.array(VALUES).astype(getattr(mx, dtype)).T}
    if dtype != "bfloat16":
        arrays["numpy"] = VALUES.astype(dtype).T
    with Writer(trace) as writer:
        writer.step([1, 2, 3, 4])
        for name, array in arrays.items():
            writer.tap(name, array)
    for name in arrays:
        torch.testing.assert_close(load_file(trace)[f"0/{name}"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(("room", "is_in_place"), [(64, False), (1024, True), (1 << 20, False)])
def test_values_stay_in_place_if_the_header_about_fills_its_room(
    trace: Path, monkeypatch: pytest.MonkeyPatch, room: int, is_in_place: bool
) -> None:
    monkeypatch.setattr("layerdiff._spool.DEFAULT_ROOM", room)
    values, name = torch.arange(30_000.0).reshape(3, -1), 'a "name" with \\ and é'
    with Writer(trace) as writer:
        writer.step([1, 2, 3])
        writer.tap(name, values)
    assert torch.equal(load_file(trace)[f"0/{name}"], values)
    assert (int.from_bytes(trace.read_bytes()[:8], "little") == room - 8) == is_in_place
    assert list(trace.parent.iterdir()) == [trace]


def test_steps_follow_each_other_or_roll_back(trace: Path) -> None:
    with Writer(trace, engine='my "port"', allow=["tf32", "f16-cache"]) as writer:
        writer.step(torch.tensor([[5, 6, 7]]))
        writer.step(mx.array([8]))
        writer.step((9, 4), start=2)
    tensors = load_file(trace)
    assert [tensors[f"{step}/tokens"].tolist() for step in range(3)] == [[5, 6, 7], [8], [9, 4]]
    assert [tensors[f"{step}/positions"].tolist() for step in range(3)] == [[0, 1, 2], [3], [2, 3]]
    metadata = safe_open(trace, "np").metadata()
    assert metadata == {"layerdiff_version": "1", "engine": 'my "port"', "allow": "f16-cache,tf32"}


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("x", VALUES.T, "one row for each of 3"),
        ("x", VALUES > 0, "cannot record bool"),
        (VALUES, "x", "name first"),
        ("x", [1.0], "cannot record list"),
        ("tokens", VALUES, "already has"),
    ],
)
def test_an_error_leaves_the_old_file(trace: Path, name: str, array: object, message: str) -> None:
    trace.write_text("old")
    with pytest.raises((ValueError, TypeError), match=message), Writer(trace) as writer:
        writer.step([1, 2, 3])
        writer.tap(name, array)
    assert [path.read_text() for path in trace.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("tokens", [[], [-1], np.ones((2, 2, 2), np.int32), VALUES[0]])
def test_a_step_needs_token_ids(trace: Path, tokens: object) -> None:
    with pytest.raises(ValueError, match="token ids"), Writer(trace) as writer:
        writer.step(tokens)


@pytest.mark.parametrize("eps", [2e-5, 1e-3])
def test_a_numpy_engine_is_judged(trace: Path, eps: float) -> None:
    weights = {name: w.float().numpy() for name, w in load_file(MODELS / "mistral" / "model.safetensors").items()}
    tokens, norm = [4, 8, 15, 16, 23, 42], "model.layers.0.input_layernorm"
    with Writer(trace) as writer:
        writer.step(tokens)
        writer.tap("model.embed_tokens", x := weights["model.embed_tokens.weight"][tokens])
        writer.tap(norm, x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weights[f"{norm}.weight"])
    run = verify(MODELS / "mistral", trace)
    if eps == 2e-5:
        assert_clean(run)
    else:
        assert faults(run) == [norm]


def test_a_cache_keeps_its_positions_in_a_step_of_one_token(tmp_path: Path) -> None:
    trace = tmp_path / "trace.safetensors"
    with Writer(trace) as writer:
        writer.step([5])
        writer.tap("attn.k_cache", np.zeros((7, 4), np.float32))
    assert safe_open(trace, "np").get_tensor("0/attn.k_cache").shape == (7, 4)


def test_a_checkpoint_is_never_replaced(trace):
    for _ in range(2):
        with Writer(trace) as writer:
            writer.step(5)
    shutil.copy(MODELS / "mistral" / "model.safetensors", trace)
    with pytest.raises(ValueError, match="may be a checkpoint"):
        Writer(trace)


def test_no_file_of_a_checkpoint_is_replaced_or_hidden(tmp_path):
    model = shutil.copytree(MODELS / "llama", tmp_path / "model")
    (model / "README.md").write_text("A model card")
    (tmp_path / "link").symlink_to("model/tokenizer.json")
    names = ["config.json", "README.md", "model.safetensors", "chat_template.jinja", "../link", "../model/config.json"]
    for name in names:
        with pytest.raises(ValueError, match="a file of the checkpoint"):
            Writer(model / name)
    for _ in range(2):
        with Writer(model / "run.safetensors") as writer:
            writer.step(5)


def test_sequences_give_parents_and_a_single_one_stays_version_1(trace: Path) -> None:
    with Writer(trace) as writer:
        writer.step([5, 6])
        writer.step([7], start=1)
        writer.step([8], parents=[2])
        writer.step([9])
        assert writer.start == 3
    assert safe_open(trace, "np").metadata()["layerdiff_version"] == "1"
    with Writer(trace) as writer:
        writer.step([5, 6, 9], sequences="aab")
        writer.step([7, 8], sequences=list(np.array(["b", "a"])), outputs=[])
        writer.step([1, 2], parents=[4, 4])
        writer.step(np.array([[0, 3], [3, 4]]), positions=[[-1, 0], [0, 1]])
        writer.tap("hidden", np.ones((2, 2, 3), np.float32))
        writer.tap("logits", np.ones((2, 1, 5), np.float32))
        with pytest.raises(ValueError, match="row 11 has the parent 11"):
            writer.step([1], parents=[11])
    file = safe_open(trace, "np")
    parents = [file.get_tensor(f"{step}/parents").tolist() for step in range(4)]
    assert parents == [[-1, 0, -1], [2, 1], [4, 4], [-1, -1, -1, 9]]
    assert [file.get_tensor(f"3/{name}").shape for name in ("hidden", "logits")] == [(4, 3), (2, 5)]
    assert (file.get_tensor("3/outputs").tolist(), file.metadata()["layerdiff_version"]) == ([1, 3], "2")


def test_a_write_that_ctrl_c_cuts_short_leaves_no_trace(trace):
    """Python raises KeyboardInterrupt once a call into C returns, so the bytes are written and not yet counted."""

    def interrupt_after_write(_frame, event, function):
        if event == "c_return" and function.__name__ == "write":
            raise KeyboardInterrupt

    with Writer(trace) as writer:
        writer.step([1, 2, 3])
        sys.setprofile(interrupt_after_write)
        with pytest.raises(KeyboardInterrupt):
            writer.tap("lost", np.tile(VALUES + 100, 9))
        sys.setprofile(None)
        writer.tap("kept", VALUES)
    tensors = load_file(trace)
    assert "0/lost" not in tensors
    assert np.array_equal(tensors["0/kept"], VALUES)
