"""The parts of the vLLM connector that need no vLLM. tests/vllm has the rest."""

import itertools
import subprocess
import sys
import time
import types

import pytest
import safetensors.torch
import torch

import kvferry as kf
from kvferry._serving import fingerprint as _fingerprint
from kvferry._serving import handover
from kvferry.vllm import _ticket
from kvferry.vllm._adapters import Adapters
from kvferry.vllm._layout import (
    Attention,
    Component,
    Group,
    Kind,
    Rank,
    Recurrent,
    split_layer_name,
)
from kvferry.vllm._orders import Load, Orders, Push
from kvferry.vllm._settings import Settings
from kvferry.vllm._worker import WorkerSide

ALONE = Rank(tp_rank=0, tp_size=1, total_layers=2)
NAMES = ["model.layers.0.attn", "model.layers.1.attn"]


def pool(order="LBHNC", blocks=8, heads=2, tokens=4):
    """Random, as [layer, block, head, token, content], with `order` in memory."""
    sizes = dict(zip("LBHNC", (2, blocks, heads, tokens, 8), strict=True))
    return torch.randn([sizes[axis] for axis in order]).permute([order.index(a) for a in "LBHNC"])


def attention(tensors, block_size=4, total_heads=2, **form):
    layers = [Attention(n, t, total_heads, **form) for n, t in zip(NAMES, tensors, strict=True)]
    return Group(Kind.FULL, block_size, layers, ALONE)


def move(sources, source_blocks, targets, target_blocks, num_tokens, tokens):
    with kf.Coordinator() as coordinator:
        where = {"coordinator": coordinator.address, "model": "weights", "instance": "server"}
        outgoing = [
            kf.Sender(g.cache, **where).send(
                "r", g.slots(source_blocks, num_tokens, range(num_tokens))
            )
            for g in sources
        ]
        incoming = [
            kf.Receiver(g.cache, **where).receive("r", g.slots(target_blocks, num_tokens, tokens))
            for g in targets
        ]
        for transfer in incoming + outgoing:
            transfer.wait(10)


def settings(role="kv_producer", **extra):
    config = types.SimpleNamespace(
        kv_role=role, kv_port=14579, engine_id=role, kv_connector_extra_config=extra
    )
    return Settings.read(config)


def test_importing_the_package_does_not_import_vllm():
    check = "import kvferry.vllm, sys; assert not {'vllm', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)


@pytest.mark.parametrize("order", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_rows_move_between_memory_orders_and_block_sizes(order):
    source, target = pool(order), pool("LBNHC", tokens=8)
    expected = target.clone()
    for token in range(8, 11):
        expected[:, 2, :, token % 8] = source[:, 6, :, token % 4]
    move([attention(source)], [5, 1, 6], [attention(target, 8)], [7, 2], 11, range(8, 11))
    assert torch.equal(target, expected)


@pytest.mark.parametrize(
    ("order", "pages"), [("LHBNC", 1), ("BLNHC", 1), ("LBHNC", 2), ("LBNHC", 2)]
)
def test_tiles_move_in_whole_blocks(order, pages):
    source, target = (pool(order, blocks=8 * pages, tokens=4 // pages) for _ in range(2))
    expected = target.clone()
    expected.unflatten(1, (8, pages))[:, [2, 3]] = source.unflatten(1, (8, pages))[:, [1, 6]]
    sides = [attention(t, tiling="tiles", pages_per_block=pages) for t in (source, target)]
    move(sides[:1], [5, 1, 6], sides[1:], [7, 2, 3], 9, range(4, 9))
    assert torch.equal(target, expected)


@pytest.mark.parametrize(
    "other", [{"tiling": None}, {"tiling": "other"}, {"tiling": "tiles", "encoding": "fp8_e5m2"}]
)
def test_tiles_are_refused_by_a_cache_that_keeps_them_otherwise(other):
    sides = attention(pool(), tiling="tiles"), attention(pool(), **other)
    with pytest.raises(kf.TransferError) as failure:
        move(sides[:1], [1], sides[1:], [1], 4, range(4))
    assert failure.value.code is kf.ErrorCode.MISMATCH


def test_tiles_that_are_in_pieces_are_refused():
    with pytest.raises(ValueError, match="neither they nor their heads are contiguous"):
        attention(pool()[..., :4], tiling="tiles")


@pytest.mark.parametrize(("sending", "receiving"), [(2, 1), (1, 3), (6, 2), (3, 3)])
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_state_is_divided_by_channel_whatever_their_number(sending, receiving, channels_first):
    # More channels than a cache may have heads, and a component that every rank holds whole.
    whole = {"divided": torch.randn(4, 6144, 3, 1), "copied": torch.randn(4, 5, 3, 1)}

    def ranks(tp_size, scale):
        for tp_rank in range(tp_size):
            components = []
            for name, shards in (("divided", tp_size), ("copied", 1)):
                own = scale * whole[name].chunk(shards, 1)[tp_rank % shards].contiguous()
                if not channels_first:
                    own = own.transpose(1, 2).contiguous().transpose(1, 2)
                components.append(Component(name, own, 1 if name == "copied" else None))
            layers = [Recurrent("layers.0", components)]
            yield Group(Kind.STATE, 4, layers, Rank(tp_rank, tp_size, 1)), components

    targets = dict(ranks(receiving, 0))
    move(dict(ranks(sending, 1)), [0, 3, 1], targets, [0, 2], 8, range(8))
    for got, (_, wanted) in zip(targets.values(), ranks(receiving, 1), strict=True):
        for component, source in zip(got, wanted, strict=True):
            assert torch.equal(component.tensor[2], source.tensor[3])
            assert not component.tensor[[0, 1, 3]].any()


def test_blocks_that_have_left_the_window_have_no_slots():
    source, target = pool(), pool()
    expected = target.clone()
    expected[:, 2, :, :2] = source[:, 3, :, :2]
    move([attention(source)], [0, 3], [attention(target)], [0, 2], 6, range(6))
    assert torch.equal(target, expected)
    assert attention(pool()).slots([0, 3], 6, range(5)).tolist() == [-1, -1, -1, -1, 12, -1]
    assert attention(pool(), tiling="tiles").slots([0, 3], 6, range(6)).tolist() == [-1, 3]


def test_a_layer_is_numbered_by_the_first_whole_number_in_its_name():
    assert split_layer_name("gpt2.h.11.attn.0") == (11, "gpt2.h.*.attn.0")
    with pytest.raises(ValueError, match="no number"):
        split_layer_name("gpt2.attn")


def test_a_worker_reports_each_end_once_and_a_foreign_digest_as_a_failure():
    def hand_over(name, block, tokens=range(4), digest=b"same"):
        return Load(name, f"id-{name}", 4, tokens, ([block],), (digest,))

    with kf.Coordinator() as coordinator:
        prefill, decode = (
            WorkerSide(
                {0: attention(pool())},
                settings(role, coordinator=coordinator.address),
                "m",
                Adapters(),
                0,
                False,
            )
            for role in ("kv_producer", "kv_consumer")
        )
        names = ["aborted", "cached", "foreign", "good", "misplaced"]
        offers = [Push(f"id-{name}", 4, 4, ([1],), True, (b"same",)) for name in names]
        prefill.before_step(Orders(written=offers))
        loads = [
            hand_over("cached", 1, tokens=range(0)),
            hand_over("foreign", 2, digest=b"other"),
            hand_over("good", 3),
            hand_over("misplaced", 99),
        ]
        decode.start_loads(Orders(loads=loads, cancels=["id-aborted"]))
        sent, received, failed = [], [], []
        deadline = time.monotonic() + 10
        while (len(sent) < 5 or len(received) < 3) and time.monotonic() < deadline:
            prefill.take_loaded()
            sent += prefill.take_news().ended_offers
            loaded = decode.take_loaded()
            received += loaded.ended
            failed += loaded.failed
            time.sleep(0.001)
    assert sorted(sent) == [f"id-{name}" for name in names]
    assert sorted(received) == ["foreign", "good", "misplaced"]
    assert sorted(failed) == ["foreign", "misplaced"]


def test_the_producer_hosts_the_coordinator_unless_one_is_named():
    assert settings().options.hosts_coordinator
    assert settings().options.of_nodes["coordinator"] == "127.0.0.1:14579"
    assert not settings("kv_consumer").options.hosts_coordinator
    assert not settings(coordinator="host:1").options.hosts_coordinator
    assert settings(coordinator="host:1", host_coordinator=True).options.hosts_coordinator


def test_fixed_ports_count_up_by_node():
    options = settings(listen="[::1]:7000", metrics="127.0.0.1:0").options.of_node(3)
    assert (options["listen"], options["metrics"]) == ("[::1]:7003", "127.0.0.1:0")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cheksum": True}, "has cheksum, which kvferry does not know"),
        ({"timeout": "30"}, "timeout must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"host_coordinator": "false"}, "true or false"),
        ({"host_coordinator": True, "coordinator": ["a:1", "b:1"]}, "one address"),
        ({"history": -1}, "history must be"),
        ({"history": 60}, "kv_both"),
        ({"model": ""}, "a name for the weights"),
        ({"transport": "nccl"}, "deadlock"),
        ({"role": "kv_both"}, "which server hosts"),
    ],
)
def test_a_bad_configuration_names_its_fault(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        settings(**arguments)


def test_only_an_id_of_the_connector_is_taken_from_the_parameters():
    ids = [_ticket.new_transfer_id(name) for name in ("a", "a", "\n\ud800é" * 500)]
    assert len(set(ids)) == 3
    for good in ids:
        assert _ticket.transfer_id_in(_ticket.params_for_decode(good, 1, "p", 1, False)) == good
    for bad in (None, 1, [ids[0]], "request-1", ids[0] + "\n", "a" * 100 + ids[0]):
        assert _ticket.transfer_id_in({"remote_request_id": bad}) is None


def test_a_routers_name_gives_both_servers_one_id():
    names = ["a", "a" * 5000, "a" * 5001, "\n\ud800é"]
    ids = [handover.routed_id({"transfer_id": name}) for name in names]
    assert len(set(ids)) == len(names)
    for name, routed in zip(names, ids, strict=True):
        assert _ticket.transfer_id_in({"transfer_id": name}) == routed
        assert _ticket.transfer_id_in({"remote_request_id": routed}) == routed
    assert not any(handover.routed_id({"transfer_id": bad}) for bad in (None, "", 5, ["a"]))


def test_only_a_token_of_the_model_can_be_forced():
    for given, taken in [(0, 0), (9, 9), *((bad, None) for bad in (10, -1, True, "1", 1.0, None))]:
        assert _ticket.first_token_in({"first_token": given}, vocabulary=10) == taken


def test_the_digest_covers_all_that_decides_the_kv_and_no_more():
    def payload(adapter="", media=None, **changes):
        fields = dict.fromkeys(["prompt_embeds", "prompt_is_token_ids"])
        fields |= {"all_token_ids": [1, 2, 3], "mm_features": [], **changes}
        digests = _ticket.prompt_digests(types.SimpleNamespace(**fields), 2, media)
        return handover.payload(digests, adapter)

    def image(name, contents=None, offset=0, prefix=""):
        position = types.SimpleNamespace(offset=offset, length=1)
        ids = {"identifier": prefix + name, "mm_hash": name}
        features = [types.SimpleNamespace(mm_position=position, **ids)]
        return payload(mm_features=features, media=contents and [contents])

    assert handover.agree(payload(), payload(all_token_ids=[1, 2, 9]))
    assert handover.agree(image("cat", "whiskers"), image("cat", prefix="adapter's path:"))
    assert handover.agree(image("cat", "whiskers"), image("salted cat", "whiskers"))
    unlike = [
        payload(),
        payload(all_token_ids=[1, 9, 3]),
        payload(adapter="1a2b"),
        image("cat", "whiskers"),
        image("cat", "whiskers", offset=1),
        image("dog", "cat"),
        payload(prompt_embeds=torch.zeros(3, 4, dtype=torch.bfloat16)),
        payload(prompt_embeds=torch.ones(3, 4, dtype=torch.bfloat16)),
    ]
    assert not any(handover.agree(*pair) for pair in itertools.combinations([*unlike, None], 2))


@pytest.fixture
def fingerprint(tmp_path, monkeypatch):
    """Of tensors that are saved in several files, and that each make several pieces."""
    monkeypatch.setattr(_fingerprint, "_PIECE_BYTES", 20_000)
    monkeypatch.setattr(_fingerprint, "_READ_BYTES", 3_000)

    def fingerprint(tensors, files=1, suffix="safetensors", shares=1):
        save = safetensors.torch.save_file if suffix == "safetensors" else torch.save
        paths = [str(tmp_path / f"{number}.{suffix}") for number in range(files)]
        for number, path in enumerate(paths):
            save(dict(list(tensors.items())[number::files]), path)
        pieces = (_fingerprint.of_pieces(paths, share, shares) for share in range(shares))
        return tuple(sorted(itertools.chain(*pieces)))

    return fingerprint


def weights():
    return {f"layer.{n}": torch.full((64, 256), float(n)) for n in range(10)}


def test_a_fingerprint_does_not_depend_on_the_division_into_files_or_shares(fingerprint):
    assert fingerprint(weights()) == fingerprint(weights(), files=3, shares=7)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_fingerprint_shows_any_one_value(fingerprint, suffix):
    fingerprints = [fingerprint(weights(), suffix=suffix)]
    for index in (0, 749, 750, 4999, 5000, 7777, 12345, -1):
        edited = weights()
        edited["layer.4"].view(-1)[index] += 0.001
        fingerprints.append(fingerprint(edited, suffix=suffix))
    assert len(set(fingerprints)) == len(fingerprints)


def test_a_fingerprint_shows_names_shapes_and_order(fingerprint):
    swapped, reshaped, first, second = weights(), weights(), weights(), weights()
    swapped["layer.1"], swapped["layer.2"] = swapped["layer.2"], swapped["layer.1"]
    reshaped["layer.1"] = reshaped["layer.1"].view(256, 64)
    first["layer.1"].view(-1)[0] = second["layer.1"].view(-1)[5000] = 0
    unlike = (weights(), swapped, reshaped, first, second)
    assert len(set(map(fingerprint, unlike))) == len(unlike)


@pytest.mark.parametrize("contents", [b"", b"\xff" * 20, b"\x02\0\0\0\0\0\0\0[]"])
def test_a_file_that_is_no_checkpoint_is_named(tmp_path, contents):
    (tmp_path / "bad.safetensors").write_bytes(contents)
    with pytest.raises(ValueError, match=r"bad\.safetensors has no safetensors header"):
        _fingerprint.of_pieces([str(tmp_path / "bad.safetensors")])
