"""transformers, split over two processes."""

import subprocess
import sys
from pathlib import Path

import layerdiff
import pytest
from program import faults, said, verify
from tiny import tiny

PROJECTION = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny("llama", attention_bias=True).save_pretrained(folder)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", Path(__file__).with_name("split_run.py"), folder], check=True)
    return folder


def judged(folder, name):
    return verify(folder, folder / f"{name}.rank1.trace", folder / f"{name}.rank0.trace", "--no-save")


@pytest.mark.parametrize("name", ["right", "bias-on-one"])
def test_a_right_run_passes(folder, name):
    run = judged(folder, name)
    assert (run["verdict"], run["gaps"], run["engine"]) == ("pass", [], "transformers on cpu, 2 ranks")
    assert not any("_proj" in tap for tap in run["unjudged"])


@pytest.mark.parametrize(
    ("name", "tap", "words"),
    [
        ("bias-on-both", PROJECTION, "2 ranks add the bias"),
        ("wrong-part", f"{PROJECTION}:partial", "multiplied by 1.01"),
        ("mean", PROJECTION, "the fault lies in their reduction"),
        ("wrong-copy", "model.layers.1.input_layernorm", "it is wrong on rank 1"),
    ],
)
def test_a_fault_is_located_and_explained(folder, name, tap, words):
    run = judged(folder, name)
    assert faults(run) == [tap]
    assert words in said(run)


def test_a_missing_reduction_shows_where_the_parts_are_first_read(folder):
    run = judged(folder, "unreduced")
    assert faults(run)[0] == "model.layers.1.post_attention_layernorm:in"
    assert "were never added up" in said(run)


def test_the_files_must_be_all_ranks_of_one_run(folder):
    first, second = (folder / f"right.rank{rank}.trace" for rank in range(2))
    assert layerdiff.verify(folder, [first, second]).startswith("PASS")
    for traces, message in [([first], "rank 1 was not given"), ([first, first], "rank 0 is in")]:
        with pytest.raises(RuntimeError, match=message):
            layerdiff.verify(folder, traces)
