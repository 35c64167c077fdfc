"""Measure routing accuracy on public and on small models: python -m benchmarks.routes"""

import argparse
from collections import Counter

from tqdm import tqdm

from study.markdown import print_table

from . import small, zoo
from .score import collect_rows_and_roles, find_misrouted_rows

MODEL_SETS = {
    "public, development": zoo.DEVELOPMENT,
    "public, held out": zoo.HELD_OUT,
    "small, tuning": small.TUNING,
    "small, held out": small.HELD_OUT,
}
HEADER = ["", "fully correct models", "heads with AdamW", "tables with AdamW", "hidden with MiMuon"]
HEADER += ["misrouted without is_guess", "heuristic routes"]


def evaluate_model_set(title, models):
    """Return one row of the table, and print misrouted parameters outside `small.HELD_OUT`."""
    total_counts, correct_counts = Counter(), Counter()
    correct_model_count = unflagged_error_count = heuristic_count = 0
    for model_name, build_model in tqdm(models.items(), title, unit="model"):
        rows, roles = collect_rows_and_roles(*build_model())
        misrouted = find_misrouted_rows(rows, roles)
        total_counts.update(roles.values())
        correct_counts.update(role for name, role in roles.items() if name not in misrouted)
        correct_model_count += not misrouted
        unflagged_error_count += sum(not row.is_guess for row in misrouted.values())
        heuristic_count += sum(rows[name].is_guess for name in roles)
        if model_name not in small.HELD_OUT:
            for name, row in misrouted.items():
                tqdm.write(f"{model_name}: {name} is {roles[name]}, but got {row.reason}")
    return [
        title,
        f"{correct_model_count} of {len(models)}",
        *(
            f"{correct_counts[role]} of {total_counts[role]}"
            for role in ("head", "table", "hidden")
        ),
        unflagged_error_count,
        f"{heuristic_count} of {total_counts.total()}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for models in MODEL_SETS.values() for name in models]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="MODEL")
    selected_names, rows = parser.parse_args().only, []
    for title, models in MODEL_SETS.items():
        if selected := {name: build for name, build in models.items() if name in selected_names}:
            rows.append(evaluate_model_set(title, selected))
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
