import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import MLP, call

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text())


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path):
    for folder in ("examples", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=lambda *_: ["__pycache__"])
    command = [sys.executable, "-P", ROOT / "tests" / "pages.py", ROOT / page]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_readmes_first_example_gives_its_figures(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(ROOT)
    command, shown = re.search(r"(?s)\$ (.*?)\n(.*?)```", (ROOT / "README.md").read_text()).groups()
    done = call(command)
    assert done.code == 0 and done.out.splitlines()[:2] == shown.splitlines()[:2]
    for figure in (r"([\d,]+) a device \(modelled", r"MFU +([\d.]+)%", r"(\d+) micro-batches"):
        now, then = (re.search(figure, text)[1].replace(",", "") for text in (done.out, shown))
        assert float(now) == pytest.approx(float(then), rel=0.03)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(ROOT / page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in prose(ROOT / "README.md")] == []


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert (ROOT / "docs" / "reference.md").read_text() == written, "run docs/make_reference.py"


@pytest.mark.parametrize("command", ["plan", "plan --cluster a100:1x2", "verify", "explain"])
def test_every_json_key_is_documented(command):
    def keys(value):
        for key, entry in value.items():
            yield key
            if key in ("collectives", "alternatives", "baselines"):
                for record in entry.values() if key == "baselines" else entry:
                    yield from record

    answer = call(f"parcomp {command} {MLP} {'fc1' * (command == 'explain')} --json").json
    page = prose(ROOT / "docs" / "commands.md")
    assert {key for key in keys(answer) if f"`{key}`" not in page} == set()
