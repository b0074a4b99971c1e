import os
import sys
from pathlib import Path

import pytest

# Some tests make their models as the fixtures are made.
sys.path.append(str(Path(__file__).resolve().parents[3] / "fixtures" / "scripts"))
pytest.register_assert_rewrite("program")
# Triton reads this when it is first imported, which torch may do in any test.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def trace(tmp_path: Path) -> Path:
    return tmp_path / "trace.safetensors"


@pytest.fixture(scope="session")
def recorder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """`llama-record`, built against the llama.cpp in the folder LLAMA_PREFIX."""
    import llama_record  # Its folder is on the path only now.

    return llama_record.build(Path(os.environ["LLAMA_PREFIX"]), tmp_path_factory.mktemp("llama"))
