"""The examples of each page run as they are written, in order, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import ROOT, assert_same, hub_weights, program, rank_jobs
from tools.gloo_ranks import on_ranks

BUCKET = "s3://bucket"
# These blocks are shown, and not run.
DATA = ("text", "json", "toml")
# A block that starts so sets up these very tests, or runs them.
SETUP = ("pip ", "make ", "git ")
# Lightning and PEFT warn of much that is beside the point.
NOISY = ("training.md", "lossy.md", "lightning.md")
ONLY_OUR_WARNINGS = pytest.mark.filterwarnings("ignore", "error::tensorstore_ckpt.CheckpointWarning")
ON_TWO_RANKS = ("distributed.md",)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(page):
    return [(language, code) for language, code in blocks(page) if language not in DATA and not code.startswith(SETUP)]


def _readme(names, printed):
    assert os.path.getsize("b.tsckpt") < 0.02 * os.path.getsize("a.tsckpt")


def _converting(names, printed):
    assert tc.diff("adam.onnx", "adam.tsckpt").equal
    state = tc.load(dict(blocks(ROOT / "docs/converting.md"))["json"].encode())
    assert (state["w"].tolist(), bool(np.isnan(state["b"])), state["step"]) == ([0.5, -1.0], True, 7)


def _distributed(names, printed):
    assert len(list(Path("step-100").glob("piece-*"))) == 2


def _training(names, printed):
    assert "best loss" in printed
    assert "Would delete" in printed
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def _transformers(names, printed):
    assert tc.CheckpointManager("run", readonly=True).steps == [15, 20]
    assert_same(names["trained"].state_dict(), names["trainer"].model.state_dict())


# What must hold afterwards, beyond a page's own assertions.
OUTCOMES = {
    "README.md": _readme,
    "converting.md": _converting,
    "distributed.md": _distributed,
    "training.md": _training,
    "transformers.md": _transformers,
}
PAGES = [
    pytest.param(page, id=page.name, marks=[ONLY_OUR_WARNINGS] if page.name in NOISY else [])
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if examples(page)
]


def _within_reach(code, request):
    """The code with the tests' own bucket in it. It may name no other remote place but a model on the Hub."""
    for address in re.findall(r"\w+://[^\s\"']*", code):
        if address.startswith("hf://"):
            hub_weights("/".join(address.split("/")[2:4]).partition("@")[0])
        else:
            assert f"{address}/".startswith(f"{BUCKET}/"), f"No test serves {address}. Show it in a `text` block."
    return code.replace(BUCKET, request.getfixturevalue("s3").url) if BUCKET in code else code


def _run_program(language, code):
    assert language in ("sh", "js"), f"Mark each block as python, sh, js or one of {DATA}."
    if "h5dump" in code:
        program("h5dump")
    command = ["bash", "-e", "-c", code]
    if language == "js":
        os.symlink(ROOT / "tools/js-reader/node_modules", "node_modules")
        command = [program("node"), "--input-type=module", "--eval", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert not done.stderr or "hf://" in code  # The Hub's client reports there.
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_the_examples(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    steps = [(language, _within_reach(code, request)) for language, code in examples(page)]
    if page.name in ON_TWO_RANKS:
        script = "\n".join(code for language, code in steps if language == "python")
        assert on_ranks(2, rank_jobs.run_in, tmp_path, script) == [None] * 2
    names, printed = {"__name__": "__main__"}, ""
    for language, code in steps:
        if language != "python":
            printed += _run_program(language, code)
        elif page.name not in ON_TWO_RANKS:
            exec(compile(code, page, "exec"), names)
    if page.name in OUTCOMES:
        OUTCOMES[page.name](names, printed)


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
