"""Records a checkpoint that transformers splits over the processes of `torchrun`, right and with planted faults."""

import sys
from pathlib import Path
from unittest.mock import patch

import layerdiff
import torch
import transformers
from transformers.distributed import DistributedConfig

folder = Path(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
rank, layer = torch.distributed.get_rank(), model.model.layers[1]
projection = layer.self_attn.o_proj


def record(name):
    ids = torch.tensor([[0, 0, 5, 6, 7], [9, 8, 7, 6, 5]])
    with layerdiff.watch(model, folder / f"{name}.trace"):
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=3, min_new_tokens=3, do_sample=False)


def changed(change):
    """The projection gives what `change` makes of this rank's product, which has no bias yet."""
    return patch.object(projection, "forward", lambda x: change(x @ projection.weight.to_local().T))


def reduced(part):
    torch.distributed.all_reduce(part)
    return part


bias = projection.bias.to_local()
record("right")
with changed(lambda part: reduced(part + bias * (rank == 0))):
    record("bias-on-one")
with changed(lambda part: reduced(part + bias)):
    record("bias-on-both")
with changed(lambda part: reduced(part * (1 + rank / 100)) + bias):
    record("wrong-part")
with changed(lambda part: reduced(part) / 2 + bias):
    record("mean")
with changed(lambda part: part + bias):
    record("unreduced")
with patch.object(layer.input_layernorm, "variance_epsilon", rank * 0.1 + 1e-6):
    record("wrong-copy")
torch.distributed.destroy_process_group()
