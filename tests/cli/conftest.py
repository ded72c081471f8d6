import pytest

from tests.commands import SMALL


@pytest.fixture(autouse=True)
def folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.mlir").write_text(SMALL)
