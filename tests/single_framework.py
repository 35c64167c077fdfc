"""Runs the README's example for one framework, in an environment with no other installed.

    python -m tests.single_framework LIBRARY [--allow-others]

It imports only the standard library, so that it shows that LIBRARY and mimuon suffice.
"""

import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text()
README_CODE_BLOCKS = re.findall(r"```python\n(.*?)```", README.replace("cupy", "numpy"), re.DOTALL)


def check_readme_example(library):
    (block,) = [block for block in README_CODE_BLOCKS if f"mimuon.adapters.{library}" in block]
    with tempfile.TemporaryDirectory() as directory:
        output = subprocess.check_output([sys.executable, "-c", block], cwd=directory, text=True)
    assert "steps orthogonalized: 100%" in output


if __name__ == "__main__":
    library = sys.argv[1]
    if "--allow-others" not in sys.argv:
        assert [name for name in ("torch", "optax") if find_spec(name)] in ([], [library])
    check_readme_example(library)
    print(f"The README's {library} example runs on Python {sys.version.split()[0]}.")
