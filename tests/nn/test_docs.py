import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["front-end.md", "training.md"])
def test_the_examples_run_and_their_asserts_hold(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert "\nassert " in code
    exec(code, {"__name__": "example"})
