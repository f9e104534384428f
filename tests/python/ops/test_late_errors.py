"""An index out of range that a kernel meets is raised by a later call on that GPU."""

import pytest
import torch

import kvferry as kf
from kvferry.ops import sglang
from ops.cases import ALL
from ops.twins import Twins

pytestmark = pytest.mark.gpu


class Scatter:
    """Scatters ones to a slot on a GPU, which starts out past the pool's end."""

    def __init__(self, device="cuda:0"):
        self.pool = torch.zeros(4, 8, device=device)
        self.cache = kf.KvCache(self.pool, axes="slot dim")
        self.ones = torch.ones(1, 8, device=device)
        self.slot = torch.tensor([4], device=device)

    def __call__(self):
        kf.scatter(self.ones, self.cache, self.slot)


def flagged():
    scatter = Scatter()
    scatter()
    scatter.slot.fill_(1)
    torch.cuda.synchronize()
    return scatter


@pytest.mark.parametrize("place", ["cuda", "host-indices"])
@pytest.mark.parametrize("name", ALL)
def test_every_operator_raises_once_in_place_of_its_work(name, place):
    twins = Twins(place, 1, tokens=5, plain=True)
    function, *arguments = ALL[name](twins)
    arguments = twins.actual(arguments)
    before = twins.snapshot()
    flagged()
    with pytest.raises(IndexError, match="earlier call on cuda:0"):
        function(*arguments)
    assert all(map(torch.equal, twins.snapshot(), before))
    function(*arguments)
    twins.check()


def test_an_operators_fault_is_raised_by_a_copy():
    scatter = Scatter()
    zero = torch.tensor([0], device="cuda")
    sglang.transfer_kv_per_layer_mla(scatter.ones, scatter.pool, zero, scatter.slot, "kernel", 1, 8)
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="earlier call"):
        kf.copy(scatter.cache, [0], scatter.cache, [1])
    kf.check_indices()


def test_raising_does_not_wait_for_the_gpu():
    scatter = flagged()
    torch.cuda._sleep(1_000_000_000)
    with pytest.raises(IndexError):
        scatter()
    scatter()
    assert not torch.cuda.current_stream().query()
    kf.check_indices()
    assert scatter.pool[:, 0].tolist() == [0, 1, 0, 0]


def test_a_capture_raises_and_goes_on_and_a_replay_sets_the_flag():
    scatter = flagged()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(IndexError):
            scatter()
        scatter()
    for _ in range(2):
        scatter.slot.fill_(4)
        graph.replay()
        torch.cuda.synchronize()
        with pytest.raises(IndexError):
            scatter()
        scatter.slot.fill_(2)
        graph.replay()
        kf.check_indices()
    assert scatter.pool[:, 0].tolist() == [0, 0, 1, 0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_gpu_has_its_own_flag():
    first, second = flagged(), Scatter("cuda:1")
    second()
    with pytest.raises(IndexError, match="cuda:1"):
        kf.check_indices("cuda:1")
    with pytest.raises(IndexError, match="cuda:0"):
        first()
