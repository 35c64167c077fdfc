"""Wrote the pickles of half-precision optax states and of CuPy's optimizer, on release 0.3.0:

    python -m tests.adapters.saved.write_pickles DIRECTORY

The CuPy pickle was written under `fake_cupy.mock_cupy()`, so it holds the adapter's class and the
fake's subclass of `numpy.ndarray`.
"""

import sys
from pathlib import Path

from ... import fake_cupy
from . import cases
from .write_format_1 import record_expected_arrays, train_run
from .write_format_2 import save_optax_pickle, save_pickle


def main(directory):
    for dtype in ("bfloat16", "float16"):
        name, run = f"optax-pickle-{dtype}", train_run(cases.Optax(dtype))
        save_optax_pickle(run, directory / name)
        record_expected_arrays(directory, name, run)
    with fake_cupy.mock_cupy():
        save_pickle(run := train_run(cases.CuPy()), directory / "cupy-pickle")
        record_expected_arrays(directory, "cupy-pickle", run)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
