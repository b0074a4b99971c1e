"""The lines of the table, and the fewest planted faults that each must locate in each type."""

HEALTHY = "Healthy engines that round in different ways"
HEALTHY_LAYERS = "Healthy, layer outputs only"
WHOLE_MODEL = "Healthy, all 30 layers, with all taps and with layer outputs"
PLANTED = "Planted faults, all taps"
PLANTED_LAYERS = "Planted faults, layer outputs only"
MLX = "MLX, unquantized and in five quantizations"
LLAMA_CPP = "llama.cpp in four types, with and without flash attention"
GGUF = "transformers against a GGUF conversion"
MISREAD = "A checkpoint that is misread: mlx-lm's RoPE settings, a GGUF's row order"
FAMILIES = "Random tiny models of each family, healthy"
FAMILIES_PLANTED = "Random tiny models of each family, one op 1% off"

DIFF_HEALTHY = "`diff`, healthy"
DIFF_HEALTHY_TWIN = "`diff --twin`, healthy"
DIFF = "`diff`, planted faults, all taps"
DIFF_TWIN = "`diff --twin`, planted faults, all taps"
DIFF_LAYERS = "`diff`, planted faults, layer outputs only"
DIFF_LAYERS_TWIN = "`diff --twin`, planted faults, layer outputs only"

ORDER = [
    *(PLANTED, PLANTED_LAYERS, HEALTHY, HEALTHY_LAYERS, WHOLE_MODEL, MLX, LLAMA_CPP, GGUF, MISREAD),
    *(FAMILIES, FAMILIES_PLANTED, DIFF, DIFF_TWIN, DIFF_LAYERS, DIFF_LAYERS_TWIN, DIFF_HEALTHY, DIFF_HEALTHY_TWIN),
]

# A row that is not listed must locate all of its faults.
MIN_LOCATED = {
    PLANTED: {"f32": 38, "f16": 39, "bf16": 39},
    PLANTED_LAYERS: {"f32": 38, "f16": 33, "bf16": 27},
    DIFF: {"f32": 38, "f16": 23, "bf16": 13},
    DIFF_TWIN: {"f16": 30, "bf16": 22},
    DIFF_LAYERS: {"f32": 36, "f16": 14, "bf16": 10},
    DIFF_LAYERS_TWIN: {"f16": 22, "bf16": 14},
}
