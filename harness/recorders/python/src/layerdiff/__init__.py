"""Records an engine's activations as a trace that `layerdiff verify` can judge.

`record` runs a transformers or mlx-lm model, and `watch` records whatever else one is asked to do. `record_onnx` runs an
exported one, `hooks` taps any torch or MLX module, and `Writer` takes plain arrays.
No framework is imported until it is needed. `verify` judges a trace in a test.

`serve` lets `layerdiff bisect` and `layerdiff check` drive such a model, or any `Engine`.

`check_op` runs the op suite on a torch, Triton or MLX function, and `check_formula` holds one against plain torch.
"""

from layerdiff._engine import BatchStep, Engine, NotReady, Step
from layerdiff._model_engine import ModelEngine
from layerdiff._onnx import record_onnx
from layerdiff._ops import Declined, check_formula, check_op
from layerdiff._record import hooks, record, watch
from layerdiff._serve import serve
from layerdiff._verify import verify
from layerdiff._writer import Writer

__all__ = [
    "BatchStep",
    "Declined",
    "Engine",
    "ModelEngine",
    "NotReady",
    "Step",
    "Writer",
    "check_formula",
    "check_op",
    "hooks",
    "record",
    "record_onnx",
    "serve",
    "verify",
    "watch",
]
