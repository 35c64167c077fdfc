"""Runs sharded.py and hosts.py in subprocesses, since JAX fixes its device count at startup."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def start_process(module, device_count, *arguments):
    command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    return subprocess.Popen(command, cwd=Path(__file__).parents[3], env=environment)


def assert_all_succeed(processes):
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def test_sharding_scenarios_pass_on_four_cpu_devices():
    assert_all_succeed([start_process("sharded", 4)])


def test_two_process_checkpoint_resume_matches_unsharded_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, free_port = server.getsockname()
    assert_all_succeed(
        [start_process("hosts", 2, index, free_port, tmp_path) for index in range(2)]
    )
