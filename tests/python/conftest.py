import pytest
import torch

from cluster import Cluster, Pair, claimed_slots

# The tensors here are small, and idle OpenMP threads would spin against the engine's.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        ("cpu", "cpu"),
        pytest.param(("cuda", "cuda"), marks=pytest.mark.gpu),
        pytest.param(("cuda", "cpu"), marks=pytest.mark.gpu),
        pytest.param(("cpu", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-to-".join,
)
def devices(request):
    """Where the senders' and the receivers' pools lie."""
    return request.param


@pytest.fixture(
    params=[
        {"transport": "mapped"},
        {"transport": "tcp"},
        {"transport": "ucx"},
        {"transport": "tcp", "checksum": True, "compression": "on"},
    ],
    ids=["mapped", "tcp", "ucx", "packed"],
)
def way(request):
    """Options that choose how the bytes travel."""
    return request.param


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def pair(cluster):
    """Both pools are compared with the oracle when the test ends."""
    pair = Pair(cluster)
    yield pair
    cluster.close()
    for pool in (pair.source, pair.target):
        pool.check()
        assert claimed_slots(pool.cache) == 0
