"""Executes training runs in parallel and caches their results, so that a study can resume."""

import hashlib
import json
from concurrent.futures import as_completed

from tqdm import tqdm


class CachingRunner:
    """Calls `train_fn(run_config)` in a process pool, and caches each result in a JSON file.

    `step_count`, if set, overrides the "steps" of every run config.
    """

    def __init__(self, pool, train_fn, cache_directory, step_count):
        cache_directory.mkdir(parents=True, exist_ok=True)
        self.pool = pool
        self.train_fn = train_fn
        self.cache_directory = cache_directory
        self.seconds_by_path = {}
        self.config_overrides = {"steps": step_count} if step_count else {}

    def __call__(self, title, run_groups):
        """Return the results of `run_groups`, a list of lists of run configs, nested likewise."""
        run_groups = [[config | self.config_overrides for config in group] for group in run_groups]
        uncached = {
            self.get_cache_path(config): config
            for group in run_groups
            for config in group
            if not self.get_cache_path(config).exists()
        }
        paths_by_future = {
            self.pool.submit(self.train_fn, config): path for path, config in uncached.items()
        }
        try:
            for future in tqdm(
                as_completed(paths_by_future), title, len(paths_by_future), unit="run"
            ):
                temporary_path = paths_by_future[future].with_suffix(".tmp")
                temporary_path.write_text(json.dumps(future.result()))
                temporary_path.replace(paths_by_future[future])
        finally:
            for future in paths_by_future:
                future.cancel()
        return [[self.load_result(config) for config in group] for group in run_groups]

    def get_cache_path(self, run_config):
        digest = hashlib.sha256(json.dumps(run_config).encode()).hexdigest()
        return self.cache_directory / f"{digest[:20]}.json"

    def load_result(self, run_config):
        result = json.loads(self.get_cache_path(run_config).read_text())
        self.seconds_by_path[self.get_cache_path(run_config)] = result["seconds"]
        return result

    def print_total_time(self):
        minutes = sum(self.seconds_by_path.values()) / 60
        print(f"{len(self.seconds_by_path)} runs took {minutes:.0f} CPU minutes.")
