"""The operators as torch sees them: schemas, compilation, streams and graphs."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvferry as kf
from kvferry import _native
from kvferry.ops import ArgumentError, _library, sglang
from ops.cases import ALL, DIRECT, KERNELS
from ops.twins import Table, Twins, places


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "kvferry":
            self.calls.append((function, arguments))
        return function(*arguments, **options or {})


def prepared(name, place, seed=1):
    twins = Twins(place, seed, tokens=5, plain=True)
    function, *arguments = ALL[name](twins)
    return twins, function, twins.actual(arguments)


def one_case_per_operator(place):
    """By operator: a case's name, its twins, and the call that reached the dispatcher."""
    found = {}
    for name in ALL:
        twins, function, arguments = prepared(name, place)
        with Recorder() as recorder:
            function(*arguments)
        twins.check()
        [(operator, recorded)] = recorder.calls
        found.setdefault(operator.name(), (name, twins, operator, recorded))
    return found


@pytest.mark.parametrize("place", places("cpu", "cuda"))
def test_every_operator_passes_opcheck(place):
    found = one_case_per_operator(place)
    assert set(found) == {f"kvferry::{op.name}" for op in _native.operators(torch.Tensor)}
    for _, _, operator, arguments in found.values():
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize(
    ("place", "backend"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_every_operator_runs_in_one_compiled_graph(place, backend):
    cases = [prepared(name, place) for name, *_ in one_case_per_operator(place).values()]

    @torch.compile(backend=backend, fullgraph=True)
    def call_all(calls):
        for function, arguments in calls:
            function(*arguments)

    call_all([(function, arguments) for _, function, arguments in cases])
    for twins, _, _ in cases:
        twins.check()


@pytest.mark.parametrize("name", ALL)
def test_an_operator_writes_no_view_that_its_function_made(name):
    """The Inductor of torch 2.11 counts the storage offset of such a view twice."""
    for seed in range(4):
        _, function, arguments = prepared(name, "cpu", seed)
        with Recorder() as recorder:
            function(*arguments)
        given = {id(leaf) for leaf in tree_leaves(arguments)}
        for operator, recorded in recorder.calls:
            for parameter, value in zip(operator._schema.arguments, recorded, strict=True):
                if parameter.is_write:
                    assert {id(leaf) for leaf in tree_leaves(value)} <= given, parameter.name


def test_kvferry_imports_without_torch_and_its_operators_say_that_they_need_it():
    program = "import sys; sys.modules['torch'] = None; import kvferry; import kvferry.ops"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "kvferry.ops needs torch" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cuda", "pinned"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_runs_when_its_graph_is_replayed_and_not_before(name, place):
    twins, function, arguments = prepared(name, place)
    untouched = Twins(place, 1, tokens=5, plain=True)
    ALL[name](untouched)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        function(*arguments)
        graph.capture_end()
    torch.cuda.synchronize()
    assert all(map(torch.equal, twins.snapshot(), untouched.snapshot()))
    graph.replay()
    twins.check()


@pytest.mark.gpu
def test_a_move_that_needs_scratch_memory_can_be_captured():
    twins = Twins("cuda", 2, tokens=3000)
    function, *arguments = KERNELS["move_in_place-tiled"](twins)
    arguments = twins.actual(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*arguments)
    graph.replay()
    twins.check()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("place", ["cuda", "host-indices"])
@pytest.mark.parametrize("name", ["sglang_direct-per_layer", "paged_copy_blocks"])
def test_indices_that_the_host_reads_are_refused_during_a_capture(name, place):
    _, function, arguments = prepared(name, place)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ArgumentError, match="graph"):
        function(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_copy_follows_the_work_in_the_current_stream(name):
    twins, function, arguments = prepared(name, "host-indices")
    on_gpu = [tensor for tensor in twins.allocations() if tensor.is_cuda]
    saved = [tensor.clone() for tensor in on_gpu]
    for tensor in on_gpu:
        tensor.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)
        for tensor, contents in zip(on_gpu, saved, strict=True):
            tensor.copy_(contents)
        function(*arguments)
    torch.cuda.synchronize()
    twins.check()


def test_a_compiled_call_through_a_table_keeps_its_place_among_other_uses():
    def step(pool, table, strides, target, source):
        pool.add_(1)
        sglang.copy_all_layer_kv_cache_tiled(table, strides, target, source, 1)
        return pool * 2

    pool = torch.tensor([[1.0], [5.0]])
    arguments = map(torch.tensor, ([pool.data_ptr()], [4], [1], [0]))
    doubled = torch.compile(step, backend="aot_eager")(pool, *arguments)
    assert pool.flatten().tolist() == [2, 2]
    assert doubled.flatten().tolist() == [4, 4]


def graph_operators(function, arguments):
    """The operators of ours that torch.compile puts into graphs."""
    targets = []

    def backend(graph, _inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(function, backend=backend)(*arguments)
    return [target for target in targets if getattr(target, "namespace", "") == "kvferry"]


def test_only_calls_through_addresses_stay_out_of_a_graph(monkeypatch):
    monkeypatch.setattr(_library, "_INDUCTOR_MISPLACES_VIEWS", False)
    for name, *_ in one_case_per_operator("cpu").values():
        _, *arguments = ALL[name](Twins("cpu", 1, tokens=5, plain=True))
        hidden = name == "lmcache_memcpy" or any(isinstance(a, Table) for a in arguments)
        twins, function, arguments = prepared(name, "cpu")
        assert len(graph_operators(function, arguments)) == (0 if hidden else 1), name
        twins.check()


@pytest.mark.parametrize(("first", "in_graph"), [(0, 1), (1, 0)])
def test_an_older_inductor_is_given_no_written_view_with_an_offset(first, in_graph, monkeypatch):
    monkeypatch.setattr(_library, "_INDUCTOR_MISPLACES_VIEWS", True)
    rows, pool, slots = torch.ones(3, 2)[1:], torch.zeros(4, 2)[first:], torch.tensor([0])
    arguments = rows, pool, slots, slots, "kernel", 1, 2
    assert len(graph_operators(sglang.transfer_kv_per_layer_mla, arguments)) == in_graph
    assert pool[:2, 0].tolist() == [1, 0]


@pytest.mark.gpu
def test_inductor_writes_a_view_of_an_input_with_an_offset_in_its_place():
    def store(rows, layers, slots):
        sglang.transfer_kv_per_layer_mla(rows, layers[1], slots, slots, "kernel", 1, 8)

    pool, slots = torch.zeros(6, 2, 8, device="cuda"), torch.tensor([0], device="cuda")
    torch.compile(store)(torch.ones(2, 8, device="cuda"), pool[1:], slots)
    assert pool.sum((1, 2)).tolist() == [0, 0, 8, 0, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["operator", "scatter", "copy"])
def test_a_pinned_tensor_lives_until_its_kernel_has_run(call):
    pool, slots = torch.zeros(1, 256, device="cuda"), torch.tensor([0], device="cuda")
    cache = kf.KvCache(pool, axes="slot dim")
    store = {
        "operator": lambda rows: sglang.transfer_kv_per_layer_mla(
            rows, pool, slots, slots, "kernel", 1, 256
        ),
        "scatter": lambda rows: kf.scatter(rows, cache, slots),
        "copy": lambda rows: kf.copy(kf.KvCache(rows, axes="slot dim"), slots, cache, slots),
    }[call]
    store(torch.zeros(1, 256).pin_memory())  # loads the kernel, which may wait for the GPU
    rows = torch.ones(1, 256).pin_memory()
    alive = weakref.ref(rows)
    torch.cuda._sleep(500_000_000)
    store(rows)
    del rows
    assert alive() is not None
    torch.full((1, 256), 7.0).pin_memory()  # would be given the memory of `rows`
    assert (pool == 1).all()
    store(pool.clone())
    gc.collect()
    assert alive() is None
