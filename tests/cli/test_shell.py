"""The commands as a shell meets them: their help, a full disk, and another locale."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import parcomp
from fuzz import samples
from parcomp.api.options import FIELDS
from tests.commands import SMALL, call

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def process(module, *arguments, stdout=subprocess.PIPE, env=None):
    command = [sys.executable, "-m", f"parcomp.cli.{module}", *arguments]
    return subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | (env or {})
    )


@pytest.mark.parametrize("command", ["parcomp plan", "parcomp verify", "parcomp-opt"])
def test_help_is_short_and_help_all_has_every_option(command):
    brief, full = call(f"{command} --help"), call(f"{command} --help-all")
    assert brief.code == full.code == 0
    assert "--memory-limit" in brief.out and "--help-all" in brief.out
    assert "--beta" not in brief.out and len(brief.out) < len(full.out) / 2
    flags = (name for name, field in FIELDS.items() if field.metadata.get("flag", True))
    assert all(f"--{name.replace('_', '-')}" in full.out for name in flags)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize("line", ["main plan net.mlir", "opt --auto-parallel net.mlir"])
def test_a_full_disk_is_one_line(line):
    with open("/dev/full", "w") as full:
        done = process(*line.split(), stdout=full)
    assert done.returncode == 1
    assert done.stderr.decode().splitlines() == [
        "error: cannot write the output: no space left on device; send it somewhere else"
    ]


LOGGING_PASS = """
from xdsl.passes import ModulePass

log = open("log.txt", "w")

class Log(ModulePass):
    name = "log"

    def apply(self, ctx, module):
        log.write("ran")
"""


def test_the_exit_loses_no_output():
    done = process("opt", "--auto-parallel", "net.mlir")
    assert done.returncode == 0
    assert done.stdout.decode() == call("parcomp-opt --auto-parallel net.mlir").out
    Path("logging_pass.py").write_text(LOGGING_PASS)
    done = process("opt", "--load-pass-plugin", "logging_pass.py", "-p", "log", "net.mlir")
    assert done.returncode == 0 and Path("log.txt").read_text() == "ran"


@pytest.mark.parametrize("named", [True, False])
def test_accents_in_an_ascii_locale(named):
    name = 'name = "größe"\n' if named else ""
    lines = samples.cluster(1).splitlines(keepends=True)
    head = lines.index("[[links]]\n")
    kept = [line for line in lines[:head] if not line.startswith("name")]
    Path("größe.toml").write_text("".join([name, *kept, *lines[head:]]), encoding="utf-8")
    Path("josé.mlir").write_text(SMALL)
    job = "josé.mlir", "--cluster", "größe.toml"
    done = process("main", "plan", *job, "--report", "é.html", "-o", "é.json", env=ASCII_LOCALE)
    shown = "größe" if named else ".toml"  # The locale cannot decode the name of the file.
    assert done.returncode == 0 and shown in done.stdout.decode(), done.stderr
    assert shown in Path("é.html").read_text(encoding="utf-8")
    done = process("opt", "--auto-parallel", "--print-debuginfo", *job, env=ASCII_LOCALE)
    assert done.returncode == 0 and parcomp.parse(done.stdout.decode()), done.stderr
