"""Builds a transformers model whose weights are only names and shapes, through transformers' own loader."""

import copy
import itertools
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils import cached_file

from layerdiff.graph.errors import CaptureError
from layerdiff.graph.settings import settings_of
from layerdiff.graph.weights import StoredTensor, Weight

#: The first that takes a config builds the model. The second may leave a tower out, and then has other paths.
AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM")
QUANTIZATION = ("quantization_config", "quantization")
#: A config may ask for kernels that are not installed, and that could not be read.
PLAIN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}

Shapes = dict[str, tuple[int, ...]]


def load(model: str, *, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    """The model of a checkpoint folder or a Hugging Face id, with eager attention in f32, and its settings."""
    model = str(Path(model).parent) if Path(model).is_file() else model
    settings, _ = transformers.PreTrainedConfig.get_config_dict(model)
    family = settings.get("model_type")
    if family not in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in settings):
        if "auto_map" in settings:
            raise CaptureError(f"{model} brings its own code; if you trust it, pass --trust-remote-code")
        raise CaptureError(f"transformers {transformers.__version__} has no model_type {family!r}; upgrade it")
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    # Without these settings transformers builds the float model, whose weights the program finds in a quantized one.
    quantization = [
        vars(holder).pop(key, None) for holder in (config, config.get_text_config()) for key in QUANTIZATION
    ]

    skeleton = _skeleton(config, trust_remote_code=trust_remote_code)
    # For a Hugging Face id this is the folder in the cache, which has the weights if they have been downloaded.
    folder = Path(cached_file(model, transformers.CONFIG_NAME)).parent
    stored = _stored_shapes(folder)
    # ModelOpt may have its settings in a file of their own, and stores its codes under the weights' names.
    is_quantized = any(quantization) or any(name.endswith(".weight_scale") for name in stored)
    tensors = {name: Weight.of(StoredTensor(name, shape)) for name, shape in stored.items()}
    if is_quantized or not _has_every_weight(skeleton, stored):
        tensors = _as_saved(skeleton, folder)
    loaded = type(skeleton).from_pretrained(
        None, config=skeleton.config, state_dict=tensors, dtype=torch.float32, **PLAIN_CODE
    )
    return loaded.eval().requires_grad_(False), settings_of(folder, config)


def _skeleton(config: Any, *, trust_remote_code: bool) -> Any:
    # A model that also speaks has a part that writes the text, and that part's config holds the language model's.
    parts = [getattr(config, key) for key in config.sub_configs]
    text = config.get_text_config()
    writers = [each for each in parts if each is not None and each is not text and each.get_text_config() is text]
    for own, name in itertools.product([config, *writers], AUTO_CLASSES):
        auto = getattr(transformers, name)
        has_own_code = trust_remote_code and name in getattr(own, "auto_map", {})
        if not own.is_encoder_decoder and (has_own_code or type(own) in auto._model_mapping):
            with torch.device("meta"):
                return auto.from_config(copy.deepcopy(own), trust_remote_code=trust_remote_code, **PLAIN_CODE)
    raise CaptureError(f"{config.model_type} is no decoder-only language model, and only those can be judged")


def _files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    return [folder / name for name in sorted(set(names)) if (folder / name).is_file()]


def _stored_shapes(folder: Path, *, of_mlx: bool = False) -> Shapes:
    """From the headers alone. MLX stores tensors in forms that transformers cannot load, so its files do not count."""
    shapes: Shapes = {}
    for path in _files(folder):
        with safe_open(path, "numpy") as file:
            if of_mlx or (file.metadata() or {}).get("format") != "mlx":
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    return shapes


def _has_every_weight(skeleton: Any, stored: Shapes) -> bool:
    """transformers would make up a weight that is missing, at its full size."""
    mapping, own = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    targets = {source: converter.target_patterns for converter in converters for source in converter.source_patterns}
    found = set(stored)
    for name in stored:
        target, source = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, own)
        # One stored tensor may be split into several weights.
        splits = targets.get(source, [""])
        found |= {target.replace(splits[0], split) for split in splits}
    tied = skeleton.all_tied_weights_keys
    found |= {target for target, source in tied.items() if source in found}
    found |= {source for target, source in tied.items() if target in found}
    return found >= dict(skeleton.named_parameters()).keys()


def _as_saved(skeleton: Any, folder: Path) -> dict[str, Weight]:
    """The tensors that `save_pretrained` would write. The program finds them in quantized and MLX checkpoints too."""
    modules = {name.rpartition(".")[0] for name in _stored_shapes(folder, of_mlx=True)}
    # transformers uses a stored head even where the config ties it.
    tied = {name for name in skeleton.all_tied_weights_keys if name.rpartition(".")[0] not in modules}
    saved = revert_weight_conversion(
        skeleton, {name: it for name, it in skeleton.state_dict().items() if name not in tied}
    )
    return {name: Weight.of(StoredTensor(name, tuple(each.shape))) for name, each in saved.items()}
