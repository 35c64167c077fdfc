"""Measure routing accuracy on built-in layers: python -m benchmarks.routes.layers"""

import argparse
import gc
import importlib
import os
from itertools import product, zip_longest

from study.markdown import print_table

from . import VARIANTS, get_route

HEADER = ["", "layer configurations", "fully correct models", "refused models"]
HEADER += ["misrouted without is_guess"]


def evaluate_framework(framework):
    """Return one row of the table, and print each misrouted model."""
    module = importlib.import_module(f"{__package__}.{framework}_layers")
    cases = module.list_cases()
    gc.freeze()  # each search for a live model then skips the imported modules
    correct_count = refused_count = unflagged_error_count = 0
    for (case_name, case), (is_last, name) in product(cases.items(), VARIANTS):
        expected = case.get_expected_routes(is_last)
        try:
            rows = module.collect_rows(case, is_last, name)
        except ValueError as error:
            refused_count += 1
            print(f"{case_name} named {name}: {error}")
            continue
        pairs = zip_longest(rows, expected)
        misrouted = [row for row, route in pairs if row is None or get_route(row) != route]
        correct_count += not misrouted
        unflagged_error_count += sum(not row.is_guess for row in misrouted if row)
        if misrouted:
            print(f"{case_name} named {name}: {list(map(get_route, rows))}, expected {expected}")
    gc.unfreeze()
    correct = f"{correct_count} of {len(cases) * len(VARIANTS)}"
    return [framework, len(cases), correct, refused_count, unflagged_error_count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["keras", "mlx"], default=["keras", "mlx"])
    os.environ.setdefault("KERAS_BACKEND", "torch")
    print_table(HEADER, list(map(evaluate_framework, parser.parse_args().only)))


if __name__ == "__main__":
    main()
