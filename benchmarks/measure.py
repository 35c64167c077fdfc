"""Interleaved timing, peak memory, and a description of the processor."""

import ctypes
import gc
import os
import platform
import re
import statistics
import time
from pathlib import Path


def time_interleaved(steps, round_count, seconds=0.15, periods=None):
    """Return each step's median seconds per call. Interleaving spreads noise evenly over them.

    Each sample repeats a step for about `seconds`, and a multiple of `periods[name]` times if that
    is set.
    """
    call_counts, samples = {}, {name: [] for name in steps}
    for name, step in steps.items():
        step()  # warmup: compiles, and initializes the state
        period = (periods or {}).get(name, 1)
        call_counts[name] = period * max(1, round(seconds / _time_calls(step, period) / period))
    for _ in range(round_count):
        for name, step in steps.items():
            time.sleep(seconds / 2)  # let the previous library's threads stop spinning
            samples[name].append(_time_calls(step, call_counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time_calls(step, call_count):
    start = time.perf_counter()
    for _ in range(call_count):
        step()
    return (time.perf_counter() - start) / call_count


def measure_peak_mebibytes(step):
    """Return the peak resident memory during `step`, minus that before it, in MiB. Linux only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_kibibytes = _read_process_status("VmRSS")
    step()
    return (_read_process_status("VmHWM") - initial_kibibytes) / 1024


def _read_process_status(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def describe_processor():
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.MULTILINE))
    name = fields.pop("model name", platform.processor())
    return ", ".join([name, *(f"{k} {v}" for k, v in fields.items()), f"{os.cpu_count()} cores"])
