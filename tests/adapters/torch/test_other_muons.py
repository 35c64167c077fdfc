"""The settings in docs/moving.md reproduce the updates of other Muon packages."""

from functools import partial

import pytest
import torch

from mimuon.adapters.torch import MiMuon

from ...matrices import assert_close


def measure_displacements(make_optimizer, shapes=((48, 16), (16, 48), (24,))):
    """Return each parameter's total change over five steps."""
    torch.manual_seed(0)
    initial_values = [0.1 * torch.randn(shape) for shape in shapes]
    params = [torch.nn.Parameter(initial.clone()) for initial in initial_values]
    optimizer = make_optimizer(params)
    for _ in range(5):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return [param.detach() - initial for param, initial in zip(params, initial_values)]


@pytest.mark.parametrize(
    ("shapes", "optimuon_options", "mimuon_options"),
    [
        ([(48, 16), (24, 24)], {}, {"normuon": True}),
        ([(48, 16), (16, 48)], {"normuon": False}, {}),
    ],
    ids=str,
)
def test_documented_options_match_optimuon(shapes, optimuon_options, mimuon_options):
    import optimuon

    common_options = {"lr": 0.02, "weight_decay": 0.1, "ns_dtype": torch.float32}
    mimuon_options = mimuon_options | {"tau": 0, "nesterov": True, "lr_scaling": "original"}
    mimuon_options |= {"cautious_weight_decay": True}
    expected = measure_displacements(
        lambda params: optimuon.Muon(params, **common_options, **optimuon_options), shapes
    )
    # optimuon's Polar Express uses different safety factors, including a division of X by 1.02.
    (a, b, c), *remaining = optimuon.Muon([torch.zeros(2, 2)]).defaults["ns_coefficients"]
    optimuon_coefficients = [(a / 1.02, b / 1.02**3, c / 1.02**5), *remaining]
    for coefficients, tolerance in [(optimuon_coefficients, 0.001), ("polar_express", 0.1)]:
        make_optimizer = partial(
            MiMuon, ns_coefficients=coefficients, **common_options, **mimuon_options
        )
        for actual, reference in zip(measure_displacements(make_optimizer, shapes), expected):
            assert_close(actual, reference, tolerance)
