"""Every built-in Keras and MLX layer that has weights, with its expected routes.

The expectations are model-labelled, from each layer's source. A route is the (outputs, inputs)
shape of a matrix, or `ADAMW`. Vectors are omitted.
"""

from typing import Any, NamedTuple

ADAMW = "adamw"
#: (whether the layer is the model's last, its name). The names suggest a wrong route.
VARIANTS = [(False, "layer"), (False, "lm_head"), (False, "embedding"), (True, "q_proj")]


class Case(NamedTuple):
    make_layer: Any
    hidden_routes: list
    last_routes: list | None = None  # if they differ when no layer follows
    input_shape: tuple = (6,)

    def get_expected_routes(self, is_last):
        return self.last_routes if is_last and self.last_routes else self.hidden_routes


def get_route(row):
    return row.shape if row.route == "mimuon" else ADAMW


def list_matrix_rows(report):
    return [row for row in report.rows if row.reason != "vector"]
