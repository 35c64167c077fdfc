import pytest

from mimuon.backends.numpy import NumPyBackend
from mimuon_core import Options
from mimuon_core.planning.buckets import group_buckets_for_solver, make_buckets
from mimuon_core.planning.cost import estimate_workspace_bytes
from mimuon_core.planning.plan import get_matrix_indices
from mimuon_core.routing.route import Route


def make_matrix_route(*shape):
    return Route("w", shape, "shape", ("stack", "out", "in")[-len(shape) :])


def plan_buckets(backend, routes, **options):
    arguments = dict(enumerate(routes)), get_matrix_indices(routes), backend.get_dtype("float32")
    return make_buckets(backend, Options(1.0, **options), *arguments)


@pytest.mark.parametrize("repeat_count", [20, 200])
def test_buckets_cover_every_matrix_within_the_workspace(repeat_count):
    routes = [make_matrix_route(128, 512), make_matrix_route(7, 512, 128)] * repeat_count
    backend = NumPyBackend()
    backend.bucket_bytes = 2**23
    buckets = plan_buckets(backend, routes)
    assert sorted(i for bucket in buckets for i in bucket.matrix_indices) == list(
        range(8 * repeat_count)
    )
    max_workspace_bytes = max(
        len(x.matrix_indices) * estimate_workspace_bytes(x.views[0].shape) for x in buckets
    )
    assert 2**22 < max_workspace_bytes <= 2**23


@pytest.mark.parametrize(
    ("shapes", "options", "expected_matrix_counts"),
    [
        ([(64, 64), (192, 64), (64, 256), (32, 64)], {}, [3, 1]),
        ([(64, 64), (192, 64)], {"normuon": True}, [1, 1]),
        ([(256, 256), (256, 512)], {}, [1, 1]),
        ([(8, 8)] * 16 + [(8, 9)], {}, [16, 1]),
    ],
)
def test_padding_joins_only_few_small_matrices(shapes, options, expected_matrix_counts):
    buckets = plan_buckets(
        NumPyBackend(), [make_matrix_route(*shape) for shape in shapes], **options
    )
    assert [len(bucket.matrix_indices) for bucket in buckets] == expected_matrix_counts


@pytest.mark.parametrize(("nesterov", "expected_part_count"), [(False, 4), (True, 6)])
def test_solver_calls_join_buckets_of_one_min_dim_within_limit(nesterov, expected_part_count):
    backend = NumPyBackend()
    backend.bucket_bytes, backend.padding_cost, backend.eigenvector_cost = 1, 0, float("inf")
    backend.solver_bytes = 6 * 16 * 64**2  # six Gram matrices, or three with their directions
    shapes = [(64, 256), (256, 64)] * 6 + [(8, 64), (512, 512)]
    buckets = plan_buckets(backend, [make_matrix_route(*shape) for shape in shapes])
    parts = group_buckets_for_solver(backend, Options(1.0, nesterov=nesterov), buckets)
    assert sorted(index for part in parts for index in part) == list(range(len(shapes)))
    assert all(len({min(buckets[i].views[0].shape) for i in part}) == 1 for part in parts)
    assert len(parts) == expected_part_count
