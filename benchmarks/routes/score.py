"""Compares a model's routes with the oracle's parameter roles."""

from mimuon.adapters.torch import MiMuon

from .oracle import trace_param_roles


def score_routes(model, inputs):
    """Return the oracle's roles, and the misrouted parameters' report rows, both by name."""
    rows, roles = collect_rows_and_roles(model, inputs)
    return roles, find_misrouted_rows(rows, roles)


def collect_rows_and_roles(model, inputs):
    rows = {row.parameter: row for row in MiMuon(model, lr=0.02).report().rows}
    return rows, trace_param_roles(model, inputs)


def find_misrouted_rows(rows, roles):
    return {
        name: rows[name]
        for name, role in roles.items()
        if (rows[name].route == "mimuon") != (role == "hidden")
    }
