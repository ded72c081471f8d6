import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import parcomp
from benchmarks.networks import LLAMA_7B
from parcomp import Argument, Spec
from parcomp.ir.builder import location
from parcomp.report.folding import Run, runs
from parcomp.report.page import plan_page

HOSTILE = '</td></table><script>document.title="owned"</script><img src=x onerror="alert(1)">&lt;'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data

    @property
    def sections(self):
        return [value for key, value in self.attributes if key == "id"]


def in_browser(source, folder):
    """The document as Chromium builds it."""
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        assert not os.environ.get("CI"), "CI installs chromium"
        pytest.skip("chromium is not installed")
    (folder / "plan.html").write_text(source, encoding="utf-8")
    quiet = "gpu quic background-networking component-update sync"
    flags = ["--headless", "--no-first-run", *(f"--disable-{part}" for part in quiet.split())]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    done = subprocess.run(
        [*command, (folder / "plan.html").as_uri()], capture_output=True, text=True, timeout=300
    )
    return Page(done.stdout)


def hostile_module():
    b = parcomp.Builder()
    b.location = location(HOSTILE, 7)
    x, w = b.input(Spec((8, 16), "f32")), b.input(Spec((16, 8), "f32"))
    y = b.matmul(x, w, name=HOSTILE, strategy=[[1, 4], [4, 1]])
    return parcomp.build(b, [Argument(HOSTILE + "x"), Argument("w", "parameter")], [b.relu(y)])


def test_names_stay_text_in_a_browser(tmp_path):
    plan = parcomp.parallelize(hostile_module(), cluster="a100:1x4").plan
    page = in_browser(plan_page(plan, HOSTILE), tmp_path)
    assert page.sections == ["verdict", "baselines", "timeline", "memory", "model", "collectives"]
    assert not {"script", "img", "link"} & set(page.tags)
    assert not [key for key, _ in page.attributes if key.startswith("on") or key in ("src", "href")]
    assert f"{HOSTILE}:7:1" in page.text


def test_large_model_folds_into_a_short_page(tmp_path):
    plan = parcomp.parallelize(LLAMA_7B.build(64), cluster="h100:8x8", optimizer="adamw").plan
    source = plan_page(plan, "llama")
    page = in_browser(source, tmp_path)
    assert len(source) < 500_000
    # The first layer and the last may be split in ways of their own.
    assert "It fits" in page.text and re.search("repeated 3[012] times", page.text)
    assert all(name in page.text for name in plan.baselines)
    assert all(str(flags) in page.text for flags in plan.best_recipe_settings.values())


def test_classic_plan_has_no_baselines():
    page = Page(plan_page(parcomp.parallelize(hostile_module(), devices=4).plan, "model"))
    assert page.sections == ["verdict", "memory", "model", "collectives"]
    assert "classic cost model" in page.text


def test_runs_find_the_layer():
    assert runs("xy" + "aabcd" * 4 + "z") == [Run(0, 2, 1), Run(2, 5, 4), Run(22, 1, 1)]
