"""Smoke tests of the README's and docs' code, the examples, the benchmarks and the study."""

import importlib
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from examples import against_muon
from examples.small_gpt import SmallGPT, compute_next_byte_loss
from mimuon.adapters.torch import MiMuon

from . import single_framework

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))

pytestmark = pytest.mark.slow


def extract_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_python(*arguments, cwd=ROOT):
    return subprocess.check_output(
        [sys.executable, *map(str, arguments)], cwd=cwd, text=True, timeout=400
    )


@pytest.mark.parametrize("library", ["torch", "optax", "numpy"])
def test_readme_block_runs_with_single_framework(library):
    assert len(single_framework.README_CODE_BLOCKS) == 3
    single_framework.check_readme_example(library)


@pytest.mark.parametrize(
    "block", [pytest.param(b, id=p.name) for p in PAGES for b in extract_python_blocks(p)]
)
def test_docs_code_block_runs(block, tmp_path, monkeypatch):
    """Each block runs with the globals that the docs assume."""
    model = SmallGPT(32, 1)
    model.blocks[0].router = nn.Linear(32, 4)
    model.blocks[0].experts = nn.ParameterDict({"w_in": torch.ones(4, 32, 8)})
    compute_next_byte_loss(model, torch.ones(1, 4)).backward()
    (optimizer := MiMuon(model, lr=0.02, adamw=["*.experts.*"])).step()
    monkeypatch.chdir(tmp_path)
    exec(
        block, {"MiMuon": MiMuon, "model": model, "optimizer": optimizer, "reports": {}, "step": 1}
    )


def test_docs_links_resolve():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?(.*?)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("example", ["array_mlp", "optax_mlp"])
def test_spirals_example_converges(example, capsys):
    importlib.import_module(f"examples.{example}").main()
    assert float(capsys.readouterr().out.split()[-1]) < 0.05


def test_comparison_example_matches_muon_on_text():
    tokens = against_muon.encode_text(against_muon.load_python_documentation())
    muon_loss, mimuon_loss = (
        against_muon.train_on_text(name, tokens, 60)[0][60] for name in ("Muon", "MiMuon")
    )
    assert mimuon_loss == pytest.approx(muon_loss, rel=0.005)
    assert mimuon_loss < 3.2


def test_text_file_with_bom_and_crlf_is_accepted(tmp_path):
    text = "Ça va? Très bien.\n" * 200
    (tmp_path / "text").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert bytes(against_muon.read_tokens(tmp_path / "text").tolist()) == text.encode()
    against_muon.main(["--text", str(tmp_path / "text"), "--steps", "2", "--out", str(tmp_path)])
    assert {path.name for path in tmp_path.glob("*.png")} == {"loss.png", "gaps.png"}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "too short"), (("é" * 3000).encode("utf-16"), "not UTF-8"), (None, "Cannot read")],
)
def test_invalid_text_file_exits_with_message(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        against_muon.read_tokens(tmp_path / "text")


def test_fine_tuning_example_reduces_loss():
    initial_loss, final_loss = importlib.import_module("examples.fine_tune").main(["--steps", "2"])
    assert final_loss < initial_loss - 0.1


def test_distributed_example_reduces_loss_under_torchrun():
    launch_args = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    ]
    first_loss, _, last_loss = run_python(
        *launch_args, "-m", "examples.distributed", "--steps", 10
    ).split()[-3:]
    assert float(last_loss) < float(first_loss) - 1


def test_step_benchmark_runs_every_optimizer(tmp_path):
    from benchmarks import optimizers, workloads

    for make_step in optimizers.CPU_STEP_FACTORIES.values():
        make_step(workloads.make_case("smoke", [(2, 8, 12), (4, 2, 3, 3)]), "cpu")()
    bfloat16_case = workloads.make_case("smoke", [(8, 8)] * 2)._replace(
        dtype="bfloat16", group_size=1
    )
    for name in ("torch tau=0", "optax tau=0", "numpy tau=0", "optimuon", "optax.contrib.muon"):
        optimizers.CPU_STEP_FACTORIES[name](bfloat16_case, "cpu")()
    only_args = ["--only", "torch", "torch check_every=1", "torch tau=0"]
    table = run_python(
        "-m",
        "benchmarks.step",
        "--workloads",
        "smoke",
        "--rounds",
        1,
        *only_args,
        "--out",
        tmp_path,
    )
    assert "torch vs torch tau=0" in table
    assert (tmp_path / "step-cpu.png").exists()


def test_study_runs_and_resumes(tmp_path):
    only_args = ["--only", "MLP", "new classes after memorizing"]
    command = ["-m", "study", *only_args, "--steps", 40, "--workers", 1, "--out", tmp_path]
    first_output = run_python(*command)
    removed_path, *cached_paths = sorted((tmp_path / "runs").iterdir())
    removed_path.unlink()
    mtimes = [path.stat().st_mtime_ns for path in cached_paths]
    assert (
        run_python(*command).splitlines()[:-1] == first_output.splitlines()[:-1]
    )  # line -1 is the time
    assert [path.stat().st_mtime_ns for path in cached_paths] == mtimes
    assert len(json.loads((tmp_path / "results.json").read_text())["MLP"]["results"]) == 9


def test_training_benchmark_prints_time_fractions(capsys):
    from benchmarks import training

    training.print_time_fractions(
        {"small": (partial(training.make_lora_model, 32, 1), (2, 8))}, "cpu", 1
    )
    assert len(re.findall(r"small .*\d%", capsys.readouterr().out)) == 2


def test_gpu_benchmark_fails_without_gpu():
    env_without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu"],
        cwd=ROOT,
        env=env_without_gpu,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "torch sees no GPU" in result.stderr


def test_ambiguous_routes_benchmark_runs(monkeypatch):
    from benchmarks.routes import ambiguous
    from study.runs import load_task

    monkeypatch.setattr(ambiguous, "STEP_COUNT", 2)
    task = load_task("denoiser")
    assert ambiguous.measure_test_loss(task, ambiguous.Separable, 0, ["depthwise.*"]) > 0


def test_emulated_kernels_train_like_float32_without_being_identical():
    from benchmarks import gpu_loss

    measure_loss = partial(gpu_loss.measure_held_out_loss, gpu_loss.make_mimuon, 0, 3, "cpu")
    with gpu_loss.emulate_kernels():
        loss = measure_loss()
    assert 0 < abs(loss - measure_loss()) < 0.01
