"""The public API, the import layering, and the installed package."""

import ast
import importlib.metadata
import inspect
import pydoc
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from dataclasses import MISSING, fields
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mimuon_core
from mimuon.adapters.arguments import ARGUMENT_DOCS

from . import fake_cupy

ROOT = Path(__file__).parents[1]
PUBLIC_NAMES = {
    "mimuon_core": "Backend Options Report init min_gap newton_schulz spectral_power update",
    "mimuon.adapters.numpy": "MiMuon",
    "mimuon.adapters.cupy": "MiMuon",
    "mimuon.adapters.torch": "MiMuon",
    "mimuon.adapters.huggingface": "attach for_trainer optimizer_for",
    "mimuon.adapters.optax": ("MiMuonState metrics mimuon report restore_older scale_by_mimuon"),
    "mimuon.adapters.plot": "plot_reports",
}


def run_python(code, **kwargs):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, text=True, stdout=subprocess.PIPE, **kwargs
    ).stdout


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_names_have_docstrings(name):
    with fake_cupy.mock_cupy() if "cupy" in name else nullcontext():
        module = importlib.import_module(name)
    assert module.__all__ == PUBLIC_NAMES[name].split()
    assert all(getattr(module, symbol).__doc__ for symbol in module.__all__)


def assert_documents_every_argument(api):
    documented = re.findall(r"^ +\|? +(\w+): \S", pydoc.render_doc(api).partition("Args:")[2], re.M)
    arguments = list(inspect.signature(api).parameters)
    assert sorted(documented[: len(arguments)]) == sorted(arguments)


def assert_documents_every_option(api, **default_overrides):
    assert_documents_every_argument(api)
    keywords = inspect.signature(api).parameters
    for field in fields(mimuon_core.Options):
        if field.default is not MISSING:
            assert keywords[field.name].default == default_overrides.get(field.name, field.default)


@pytest.mark.parametrize("name", ["numpy.MiMuon", "cupy.MiMuon", "torch.MiMuon", "optax.mimuon"])
def test_adapter_declares_and_documents_every_option(name):
    module, symbol = name.split(".")
    with fake_cupy.mock_cupy() if module == "cupy" else nullcontext():
        api = getattr(importlib.import_module(f"mimuon.adapters.{module}"), symbol)
    default_overrides = {"check_every": 0} if module == "optax" else {}  # see optax/injected.py
    assert_documents_every_option(api, **default_overrides)


def test_scale_by_mimuon_documents_every_argument():
    assert_documents_every_argument(
        importlib.import_module("mimuon.adapters.optax").scale_by_mimuon
    )


def test_options_table_matches_argument_docs_and_defaults():
    table = (ROOT / "docs/options.md").read_text().replace("`", "").partition("\n## ")[0]
    rows = re.findall(r"^\| (\w+) \| (.*?) \| (.*) \|$", table, re.M)[1:]
    assert {name: description for name, _, description in rows} == ARGUMENT_DOCS
    for name, default, _ in rows:
        assert ast.literal_eval(default) == getattr(mimuon_core.Options, name, None)


def test_version_matches_metadata_and_changelog():
    assert mimuon_core.__version__ == importlib.metadata.version("mimuon")
    releases = re.findall(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[0] == mimuon_core.__version__


@pytest.mark.parametrize("library", ["numpy", "torch", "optax"])
@pytest.mark.slow
def test_adapter_imports_no_other_framework(library):
    loaded_modules = run_python(
        f"import sys, mimuon.adapters.{library}; print(*sys.modules)"
    ).split()
    assert {"torch", "optax", "jax", "cupy"} & set(loaded_modules) <= {
        library,
        library.replace("optax", "jax"),
    }


def iter_imports(path):
    """Yield the absolute names that a file imports, with source directories as package names."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


ALGORITHM_MODULES = r"mimuon_core\.(auto_tau|bucket_update|gap_test|linalg|probe|state|step)\b"


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("mimuon_core/**/*.py", r"mimuon\b|numpy|torch|jax|cupy"),
        ("mimuon_core/linalg/*.py", r"mimuon_core\.(?!linalg\.|arrays\.|backend\.|options\.)"),
        ("mimuon_core/routing/*.py", r"mimuon_core\.(?!routing\.|arrays\.)"),
        ("backends/**/*.py", r"mimuon\."),
        ("backends/*.py", ALGORITHM_MODULES),
        ("backends/torch/*.py", ALGORITHM_MODULES),
        (
            "backends/*.py",
            r"backends\.(?!inplace\.|packing\.|host\.|ndarray\.|overlap\.|gpu_kernels\.|cusolver\.)",
        ),
        (
            "backends/torch/**/*.py",
            r"backends\.(?!inplace\.|packing\.|host\.|overlap\.|gpu_kernels\.|torch\.)",
        ),
        ("adapters/*.py", r"jax|optax"),
        ("examples/**/*.py", r"study|benchmarks|tests"),
        ("study/**/*.py", r"benchmarks|tests"),
        ("benchmarks/**/*.py", r"tests"),
    ],
)
def test_layer_has_no_forbidden_imports(files, forbidden):
    imported = [name for path in ROOT.glob(files) for name in iter_imports(path)]
    assert imported
    assert not [name for name in imported if re.match(forbidden, name)]


@pytest.mark.slow
def test_example_trains_after_install_from_wheel_and_git_url(tmp_path):
    def run_command(*command, cwd=tmp_path):
        subprocess.run(command, check=True, cwd=cwd, stdout=subprocess.DEVNULL)

    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "out", "*.egg-info", "__pycache__"),
    )
    run_command("git", "init", "-q", cwd=source)
    run_command("git", "add", ".", cwd=source)
    run_command(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-qm",
        "test",
        cwd=source,
    )
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    modules = [
        p.relative_to(ROOT)
        for f in ("mimuon_core", "backends", "adapters")
        for p in (ROOT / f).rglob("*")
        if p.suffix in (".py", ".typed")
    ]
    expected = {
        p.as_posix() if p.parts[0] == "mimuon_core" else f"mimuon/{p.as_posix()}" for p in modules
    }
    assert expected == {
        name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    }

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for index, requirement in enumerate([wheel, f"git+{source.as_uri()}"]):
        run_command(sys.executable, "-m", "venv", "--without-pip", f"env{index}")
        interpreter = tmp_path / f"env{index}" / "bin" / "python"
        run_command(sys.executable, "-m", "pip", "--python", interpreter, "install", requirement)
        output = subprocess.check_output(
            [interpreter, "-m", "examples.array_mlp"], cwd=tmp_path, text=True
        )
        assert float(output.split()[-1]) < 0.05


def test_legacy_overrides_module_is_importable():
    assert (
        run_python("from mimuon_core.overrides import Overrides; print(Overrides().adamw)")
        == "()\n"
    )


def test_source_uses_only_stable_jax_modules():
    paths = [path for name in ("adapters", "backends") for path in (ROOT / name).rglob("*.py")]
    imported = [name for path in paths for name in iter_imports(path) if name.startswith("jax")]
    assert imported
    assert not [name for name in imported if re.match(r"jax\.(experimental|extend|_)|jaxlib", name)]


def test_core_and_backends_define_at_most_32_primitives():
    def get_primitives(cls):
        return {x for x, _ in inspect.getmembers(cls, inspect.isfunction) if x[0] != "_"} - {"of"}

    documented = (ROOT / "docs/architecture.md").read_text().partition("## The backends")[2]
    primitives = get_primitives(mimuon_core.Backend)
    assert len(primitives) <= 32
    assert all(f"`{name}`" in documented for name in primitives)
    for module, name in [
        ("numpy", "NumPyBackend"),
        ("torch", "CudaBackend"),
        ("jax", "JaxBackend"),
    ]:
        backend = getattr(importlib.import_module(f"mimuon.backends.{module}"), name)
        assert get_primitives(backend) == primitives
