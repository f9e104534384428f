"""Any layout and any parallelism to any other."""

import dataclasses

import pytest

import kvferry as kf
import shapes
from cluster import WAIT_S
from oracle import Place, Pool, ranks
from shapes import MHA, RECIPES, SHAPES, Shape, mha, packed, plain


def test_every_documented_recipe_is_tested():
    assert {shape.row for shape in SHAPES.values()} == set(RECIPES)


def test_the_oracle_sees_one_wrong_byte_anywhere():
    pool = Pool(SHAPES["vllm-padded"])
    pool.write("request", [3, 4])
    pool.check()
    raw = pool.tensors["layers"][0].untyped_storage()
    for offset in (0, len(raw) // 2, len(raw) - 1):
        raw[offset] ^= 1
        with pytest.raises(AssertionError, match="1 bytes"):
            pool.check()
        raw[offset] ^= 1


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_travels_to_and_from_a_plain_layout(cluster, name):
    shaped, other = SHAPES[name], Place(page_size=5, pages=30)
    cluster.hand_over(
        [{"from": Pool(shaped), "to": Pool(shaped.plain(), other)}],
        [{"from": Pool(shaped.plain(), other), "to": Pool(shaped)}],
        tokens=70,
    )


@pytest.mark.parametrize("shaped_side", ["sender", "receiver"])
def test_all_shapes_travel_in_one_transfer_between_any_memories(cluster, devices, shaped_side):
    def side(name, places):
        if name == shaped_side:
            return [{g: Pool(shape, place) for g, shape in SHAPES.items()} for place in places]
        places = [dataclasses.replace(place, page_size=5, pages=9) for place in places]
        return [{g: Pool(shape.plain(), place) for g, shape in SHAPES.items()} for place in places]

    cluster.hand_over(
        side("sender", ranks(2, pages=3, device=devices[0])),
        side("receiver", ranks(1, pages=3, device=devices[1])),
        tokens=21,
    )


@pytest.mark.parametrize(
    "parts", [mha(heads=64, dim=8), mha(dim=192, v_dim=128)], ids=["16-heads-a-rank", "k192-v128"]
)
def test_memory_orders_cross_from_tp2_to_tp4(cluster, device, parts):
    layouts = {
        "token-major": plain(parts),
        "head-major": Shape(parts, packed("LBHPD"), "Packed K and V"),
        "packed": Shape(parts, packed("LBPHD"), "Packed K and V"),
        "cross-layer": Shape(parts, packed("BHLPD"), "Packed K and V"),
        "padded": Shape(parts, packed("LBHPD", padding=1), "Packed K and V"),
    }
    pairs = {f"{a} to {b}": (layouts[a], layouts[b]) for a in layouts for b in layouts}

    def side(index, tp_size):
        places = ranks(tp_size, layers=(0, 1), pages=4, device=device)
        return [{g: Pool(pair[index], place) for g, pair in pairs.items()} for place in places]

    cluster.hand_over(side(0, 2), side(1, 4), tokens=37)


@pytest.mark.parametrize(
    ("source", "target"),
    [("mla-two-views", "mla-two-tensors"), ("mla-two-tensors", "mla-two-views")],
)
def test_one_mla_tensor_meets_two(cluster, device, source, target):
    cluster.hand_over(
        [Pool(SHAPES[source], place) for place in ranks(2, page_size=64, pages=3, device=device)],
        [Pool(SHAPES[target], place) for place in ranks(4, device=device)],
        tokens=100,
    )


@pytest.mark.parametrize(("heads", "source_tp", "target_tp"), [(12, 3, 4), (2, 4, 1), (5, 2, 3)])
def test_heads_follow_their_global_number(cluster, heads, source_tp, target_tp):
    shape = plain(mha(heads=heads))
    cluster.hand_over(
        [Pool(shape, place) for place in ranks(source_tp)],
        [Pool(shape, place) for place in ranks(target_tp)],
        tokens=50,
    )


def test_layers_follow_their_global_number_through_uneven_stages(cluster):
    def stages(*splits):
        return [Pool(plain(MHA), Place(layers=layers, total_layers=7)) for layers in splits]

    cluster.hand_over(
        stages((0, 1, 2), (3,), (6, 4, 5)), stages((0, 1), (2, 3, 4, 5, 6)), tokens=20
    )


def test_indexer_keys_and_scales_follow_the_latent_to_unaligned_slots(cluster, devices):
    indexer, latent = SHAPES["indexer"], SHAPES["sglang-mla"]

    class Combined:
        parts = latent.parts | indexer.parts

        def allocate(self, memory, place):
            (a, planes_a), (b, planes_b) = (s.allocate(memory, place) for s in (latent, indexer))
            return {"latent": a["layers"], "indexer": b["layers"]}, planes_a | planes_b

        def describe(self, tensors, place):
            pages = tensors["indexer"]
            return kf.KvCache(
                {
                    "latent": [t[:, 0] for t in tensors["latent"]],
                    "index": [t[:, :8192].unflatten(1, (64, 128)) for t in pages],
                    "index_scale": [t[:, 8192:].view(shapes.FP32).unsqueeze(2) for t in pages],
                },
                axes={"latent": "slot dim"}
                | dict.fromkeys(["index", "index_scale"], "page token dim"),
                format="fp8-index",
            )

    source, target = (Pool(Combined(), Place(page_size=64, pages=4, device=d)) for d in devices)
    source_slots, target_slots = range(7, 107), [*range(201, 251), *range(50, 100)]
    source.write("dsa", source_slots)
    target.expect("dsa", target_slots)
    cluster.sender(source).send("dsa", source_slots)
    cluster.receiver(target).receive("dsa", target_slots).wait(WAIT_S)
    target.check()


def hybrid_rank(place, state_device):
    def pool(shape, **changes):
        return Pool(shape, dataclasses.replace(place, total_layers=6, **changes))

    return {
        "full": pool(SHAPES["fp8-scaled"], layers=(2, 5)),
        "window": pool(SHAPES["flashinfer-hnd"], layers=(1, 4), pages=4),
        "state": pool(shapes.mamba2(), layers=(0, 3), page_size=1, device=state_device),
    }


def test_full_window_and_mamba_groups_go_from_tp2_to_tp4(cluster, devices):
    cluster.hand_over(
        [hybrid_rank(place, devices[1]) for place in ranks(2, device=devices[0])],
        [hybrid_rank(place, devices[1]) for place in ranks(4, page_size=10, device=devices[1])],
        tokens={"full": 100, "window": 32, "state": 1},
    )


def test_a_request_larger_than_staging_arrives(cluster, devices):
    shape = plain(mha(dim=128))
    source, target = (Pool(shape, Place(pages=80, device=device)) for device in devices)
    assert source.payload_bytes(1100) > 12 << 20
    cluster.hand_over([source], [target], tokens=1100, staging_bytes=1 << 20)
