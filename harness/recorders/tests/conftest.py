import sys
from pathlib import Path

import pytest

# Some tests make their models as the fixtures are made.
sys.path.append(str(Path(__file__).resolve().parents[3] / "fixtures" / "scripts"))
pytest.register_assert_rewrite("program")


@pytest.fixture
def trace(tmp_path: Path) -> Path:
    return tmp_path / "trace.safetensors"
