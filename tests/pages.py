"""Runs the examples of a Markdown page, in order, in the current folder.

    python -P tests/pages.py README.md

| Fence | What happens |
|---|---|
| `python` | It runs. All such blocks of a page share their names. |
| `sh` | It runs, and must succeed. |
| `console` | Each `$` line runs, and must print what follows it. `...` stands for any text. |
| any, starting with a comment that is a file name | It is saved under that name. |
| any, right after `<!-- not run: why -->` | Nothing. |

A block inside an HTML comment runs too, and so can set the scene unseen.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
FILE_NAME = re.compile(r"(?:#|//) ([\w-]+\.\w+)\n")
RUNNABLE = ("python", "sh", "console")


def shell(script):
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + ":" + os.environ["PATH"]}
    command = ["bash", "-e", "-o", "pipefail", "-c", f"exec 2>&1\n{script}"]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)


def matches(output, shown):
    parts = (" ".join(part.split()) for part in shown.split("..."))
    return re.fullmatch(".*".join(map(re.escape, parts)), " ".join(output.split()))


def run_page(page):
    text, names = Path(page).read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        skipped, language, body = block.groups()
        line = text.count("\n", 0, block.start(3))
        assert language, f"{page}:{line}: give this block a language, such as sh or text"
        if skipped:
            continue
        if file := FILE_NAME.match(body):
            Path(file[1]).write_text(body)
        elif language == "python":
            with tempfile.NamedTemporaryFile("w", suffix=".py") as source:
                print("\n" * line + body, file=source, flush=True)
                exec(compile("\n" * line + body, source.name, "exec"), names)
        elif language == "sh":
            done = shell(body)
            assert done.returncode == 0, f"{page}:{line} failed:\n{done.stdout}"
        elif language == "console":
            for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                done = shell(command)
                as_shown = matches(done.stdout, shown) and (not done.returncode or "error" in shown)
                assert as_shown, f"{page}:{line}: {command} printed:\n{done.stdout}"


if __name__ == "__main__":
    run_page(sys.argv[1])
