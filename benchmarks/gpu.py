"""Runs all GPU tests and benchmarks, in stages of a few minutes: python -m benchmarks.gpu

It needs no network. It exits immediately if a framework or Triton is missing, and with an error at
the end if any stage failed. Each stage's output is also written to <out>/<stage>.txt.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

DRIVERS = ["torch-cuda", "torch-cuda-kernels", "optax-gpu", "cupy"]
PYTEST = ["pytest", "-q", "-n", "auto", "--maxprocesses", "14", "--dist", "worksteal"]
TORCH_TESTS = [
    "tests/conformance",
    "tests/backends/test_triton.py",
    "tests/backends/test_fused.py",
    "tests/adapters/torch/test_cuda.py",
    "tests/adapters/torch/test_optimizer.py",
]


def get_stage_commands(output_directory):
    """Return each stage's module and command-line arguments."""

    def make_timing_command(library, dtype="float32"):
        step = ["benchmarks.step", "--device", "cuda", "--library", library, "--dtype", dtype]
        return [*step, "--out", str(output_directory / f"{library}-{dtype}")]

    return {
        "test-torch": [*PYTEST, "--drivers", "torch-cuda,torch-cuda-kernels", *TORCH_TESTS],
        "test-optax": [*PYTEST, "--drivers", "optax-gpu", "tests/conformance"],
        "test-cupy": [*PYTEST, "--drivers", "cupy", "tests/conformance"],
        "example-cupy": ["examples.array_mlp", "--cupy"],
        "time-torch": make_timing_command("torch"),
        "time-torch-bfloat16": make_timing_command("torch", "bfloat16"),
        "time-optax": make_timing_command("optax"),
        "time-cupy": make_timing_command("cupy"),
        "time-training": ["benchmarks.training", "--device", "cuda"],
        "compare-loss": ["benchmarks.gpu_loss"],
    }


def require_dependencies():
    if missing := [name for name in ("triton", "xdist") if not find_spec(name)]:
        sys.exit(f"Cannot run: install {' and '.join(missing)}.")
    # pytest rejects a driver that cannot run, and prints the reason.
    collect_command = [
        "pytest",
        "--collect-only",
        "--drivers",
        ",".join(DRIVERS),
        "tests/core/test_plan.py",
    ]
    if subprocess.run(
        [sys.executable, "-m", *collect_command], stdout=subprocess.DEVNULL
    ).returncode:
        sys.exit(1)


def run_stage(command, log_file):
    """Run `python -m command`, copy its output to `log_file`, and return whether it succeeded."""
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *command], stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            print(line, end="", file=log_file, flush=True)
    return process.returncode == 0


def main():
    stage_names = list(get_stage_commands(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=stage_names, default=stage_names)
    parser.add_argument("--out", type=Path, default=Path("out/gpu"))
    args = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    require_dependencies()
    args.out.mkdir(parents=True, exist_ok=True)
    failed_stages = []
    for name in args.stages:
        with (args.out / f"{name}.txt").open("w") as log_file:
            if not run_stage(get_stage_commands(args.out)[name], log_file):
                failed_stages.append(name)
    sys.exit(f"Failed: {', '.join(failed_stages)}" if failed_stages else 0)


if __name__ == "__main__":
    main()
