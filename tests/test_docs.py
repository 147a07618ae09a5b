"""The examples in the manual run as they are written, in order, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, program


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::DeprecationWarning")
@pytest.mark.parametrize("page", ["docs/guide.md", "docs/deltas.md", "docs/lossy.md", "docs/other-tools.md"])
def test_the_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    blocks = re.findall(r"^```(python|sh|js)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    namespace = {}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
            continue
        if "h5dump" in code:
            program("h5dump")
        command = ["bash", "-e", "-c", code]
        if language == "js":
            os.symlink(ROOT / "tools/js-reader/node_modules", "node_modules")
            command = [program("node"), "--input-type=module", "--eval", code]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


def test_the_readmes_example(tmp_path):
    (code,) = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "b.tsckpt").stat().st_size < 0.02 * (tmp_path / "a.tsckpt").stat().st_size


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "spec/README.md"]
    links = [(page, target) for page in pages for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    assert len(links) > 10
    for page, target in links:
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), (page, target)
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
