"""Runs a framework's example from docs/frameworks.md."""

import re
from pathlib import Path

FRAMEWORKS_PAGE = (Path(__file__).parents[1] / "docs/frameworks.md").read_text()


def assert_manual_example_trains(framework, capsys):
    blocks = re.findall(r"```py\n(.*?)```", FRAMEWORKS_PAGE, re.DOTALL)
    (block,) = [block for block in blocks if f"mimuon.adapters.{framework}" in block]
    exec(block, {})
    assert "MiMuon matrices: 1, steps orthogonalized: 100%" in capsys.readouterr().out
