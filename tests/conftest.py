"""Selects the available drivers, lists the others, and turns unexpected skips into failures."""

import gc
import os
import re
import sys
from importlib.metadata import distributions

import pytest

from .drivers import DRIVERS

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # three frameworks share one GPU
# This halves the time to compile small programs. XLA aborts on a flag that it no longer has.
if any(distribution.version.startswith("0.10.") for distribution in distributions(name="jaxlib")):
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.getenv('XLA_FLAGS', '')}"
gc.set_threshold(100_000)  # with so many libraries loaded, garbage collection took 5% of the time

#: `./run test` runs every conformance test on these, and `CORE_TESTS` on each other driver.
QUICK_DRIVERS = ("numpy", "torch")
CORE_TESTS = re.compile(
    r"test_contract\.py|test_metrics\.py|test_all_spectra|test_gap_equal|test_adamw_params"
    r"|test_default_options|test_normuon_restores|test_convolution_layout"
)
#: Runs of hundreds of steps need only these, since all drivers run the same core step. They
#: cover an in-place backend on a CPU, one on a GPU, and a functional backend.
LONG_RUN_DRIVERS = ("numpy", "torch-cuda-simulated", "torch-cuda", "optax", "optax-gpu")
#: A test with one of these markers runs only on the drivers that have the attribute set.
CAPABILITIES = {"missing_gradients": "allows_missing_gradients", "saved_state": "has_saved_format"}
collect_ignore = (
    [] if sys.platform == "linux" else ["backends/test_triton.py", "backends/test_fused*.py"]
)


def pytest_addoption(parser):
    parser.addoption(
        "--drivers",
        help=f"Comma-separated drivers to run, which must all be available: {', '.join(DRIVERS)}. "
        "By default, all that need no GPU, and those whose GPU is available.",
    )


def pytest_configure(config):
    if DRIVERS["torch-cuda"].get_unavailable_reason():
        # Triton reads this variable on import, and torch imports Triton.
        os.environ["TRITON_INTERPRET"] = "1"
    for name in get_selected_drivers(config):
        if name not in DRIVERS:
            raise pytest.UsageError(
                f"--drivers has the unknown name {name!r}; expected one of {list(DRIVERS)}."
            )
        if reason := DRIVERS[name].get_unavailable_reason():
            raise pytest.UsageError(f"The driver {name!r} is required, but {reason}.")


def get_selected_drivers(config):
    if names := config.getoption("--drivers"):
        return names.split(",")
    return [
        name
        for name, driver_class in DRIVERS.items()
        if driver_class.is_default
        if not (driver_class.is_optional() and driver_class.get_unavailable_reason())
    ]


def pytest_report_header(config):
    selected = get_selected_drivers(config)
    unselected = [
        f"{name} ({driver_class.get_unavailable_reason() or 'not selected'})"
        for name, driver_class in DRIVERS.items()
        if name not in selected
    ]
    return [f"drivers: {', '.join(selected)}", f"not run: {', '.join(unselected) or 'none'}"]


def pytest_generate_tests(metafunc):
    """Parametrize the fixtures `driver` and `inplace_driver` over the selected drivers."""
    required_capabilities = [
        x for mark, x in CAPABILITIES.items() if metafunc.definition.get_closest_marker(mark)
    ]
    needs_half = metafunc.definition.get_closest_marker("half_precision")
    has_many_steps = metafunc.definition.get_closest_marker("many_steps")
    is_core_test = CORE_TESTS.search(metafunc.definition.nodeid)
    for fixture in {"driver", "inplace_driver"} & set(metafunc.fixturenames):
        names = [
            pytest.param(
                name, marks=[] if is_core_test or name in QUICK_DRIVERS else pytest.mark.slow
            )
            for name in get_selected_drivers(metafunc.config)
            if fixture == "driver" or DRIVERS[name].is_inplace
            if all(getattr(DRIVERS[name], capability) for capability in required_capabilities)
            if not needs_half or "float16" in DRIVERS[name].dtypes
            if not has_many_steps or name in LONG_RUN_DRIVERS
        ]
        metafunc.parametrize(fixture, names, indirect=True)


def pytest_itemcollected(item):
    if item.path.parent.name in ("core", "conformance") and not item.get_closest_marker("slow"):
        item.add_marker("quick")


def pytest_collection_modifyitems(config, items):
    """Deselect the tests that need an unavailable GPU, or that no selected driver supports."""

    def is_runnable(item):
        if item.get_closest_marker("cuda") and DRIVERS["torch-cuda"].get_unavailable_reason():
            return False
        return not any("empty parameter set" in str(m.kwargs) for m in item.iter_markers("skip"))

    config.hook.pytest_deselected(items=[item for item in items if not is_runnable(item)])
    items[:] = filter(is_runnable, items)


def forbid_skip(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"Unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("may_skip") else forbid_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))


@pytest.fixture
def driver(request):
    """Yield a `Driver` class. Calling it creates a harness."""
    with (driver_class := DRIVERS[request.param]).activate():
        yield driver_class


@pytest.fixture
def inplace_driver(request):
    """Like `driver`, but only the drivers that update parameters in place."""
    yield from driver.__wrapped__(request)
