"""Runs rank_scenarios.py and two_rank_scenarios.py in real processes, with gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import rank_scenarios, two_rank_scenarios

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

#: By world size. Three ranks give uneven shards, and four allow a 2D mesh.
MODULES = {2: two_rank_scenarios, 3: rank_scenarios, 4: rank_scenarios}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


def run_ranks(world_size, directory):
    logs = [directory / f"rank {rank} of {world_size}.log" for rank in range(world_size)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [
                    sys.executable,
                    "-m",
                    MODULES[world_size].__name__,
                    str(rank),
                    str(world_size),
                    directory,
                ]
                kwargs = {"cwd": Path(__file__).parents[3], "env": os.environ | ENVIRONMENT}
                processes.append(subprocess.Popen(command, stdout=output, stderr=output, **kwargs))
        for process in processes:
            process.wait(timeout=600)
    finally:
        for process in processes:
            process.kill()
    return [log.read_text() for log in logs]


@pytest.fixture(scope="module")
def logs_by_world_size(tmp_path_factory):
    """All world sizes use one directory, so that each also loads the earlier ones' checkpoints."""
    directory = tmp_path_factory.mktemp("ranks")
    return {world_size: run_ranks(world_size, directory) for world_size in MODULES}


@pytest.mark.parametrize(
    ("world_size", "scenario"),
    [
        (world_size, scenario.__name__)
        for world_size in MODULES
        for scenario in MODULES[world_size].SCENARIOS
    ],
)
def test_scenario_passes_on_all_ranks(logs_by_world_size, scenario, world_size):
    logs = logs_by_world_size[world_size]
    if not all(f"passed {scenario}\n" in log for log in logs):
        has_started = any(f"started {scenario}\n" in log for log in logs)
        pytest.fail(
            "\n".join(logs) if has_started else "An earlier scenario failed.", pytrace=False
        )
