"""The examples of docs/training.md run as they are written."""

import re

from support import ROOT, run_python


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)


def test_the_examples(tmp_path, monkeypatch, tsckpt):
    monkeypatch.chdir(tmp_path)
    run_python("\n".join(blocks("python")))
    log, gc = (tsckpt(*line.split()[1:]) for line in "".join(blocks("sh")).splitlines())
    assert "best loss" in log
    assert "Would delete" in gc
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
