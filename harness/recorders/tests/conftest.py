from pathlib import Path

import pytest

pytest.register_assert_rewrite("program")


@pytest.fixture
def trace(tmp_path: Path) -> Path:
    return tmp_path / "trace.safetensors"
