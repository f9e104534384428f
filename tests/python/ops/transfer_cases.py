"""The cases of SGLang, LMCache and FlashInfer, and the tables that all cases go into."""

import torch

from kvferry.ops import flashinfer, lmcache, sglang, sglang_hicache
from kvferry.ops.lmcache import EngineKVFormat, TransferDirection
from ops.twins import BUFFER, CACHE, Table

KERNELS = {}
# Those that read their indices on the host, and so also take pageable memory beside a GPU's.
DIRECT = {}


def case(table, *variants):
    def register(function):
        for variant in variants or [()]:
            name = "-".join([function.__name__, *map(str, variant)])
            table[name] = lambda t, variant=variant: function(t, *variant)
        return function

    return register


def interleaved(sources, destinations):
    return [tensor for pair in zip(sources, destinations, strict=True) for tensor in pair]


def either_way(t):
    return t.pick((CACHE, BUFFER), (BUFFER, CACHE))


def page_runs(t, capacity, pages, page_size):
    """The starts of `pages` runs, which may overlap, and indices of which only they count."""
    starts = t.repeating(capacity - page_size + 1, pages)
    indices = [[start, *t.repeating(10**6, page_size - 1)] for start in starts]
    return starts, t.indices([index for group in indices for index in group])


SGLANG = [(f"{layers}_layer{mla}",) for layers in ("per", "all") for mla in ("", "_mla")]


@case(KERNELS, *SGLANG)
def sglang_kernel(t, form):
    layers = t.draw(1, 4) if "all" in form else 1
    item, slots = t.draw(1, 3) * t.head_size(), (t.tokens + 3, t.tokens + 9)
    roles = either_way(t)
    src, dst = (
        [t.buffer(role, layers, size, item) for _ in range(1 if "mla" in form else 2)]
        for role, size in zip(roles, slots, strict=True)
    )
    read, written = t.repeating(slots[0]), t.distinct(slots[1])
    for source, destination in zip(src, dst, strict=True):
        destination[:, written] = source[:, read]
    offsets = (layers, slots[0] * item, slots[1] * item) if "all" in form else ()
    indices = t.indices(read), t.indices(written)
    budget = t.pick(1, 2, 1000), t.pick(4, 32)
    function = getattr(sglang, f"transfer_kv_{form}")
    return function, *interleaved(src, dst), *indices, "kernel", 16, item, *offsets, *budget


@case(DIRECT, *SGLANG)
def sglang_direct(t, form):
    layers, page_size, heads, size = t.draw(1, 3), t.pick(1, 3, 16), t.draw(1, 3), t.head_size()
    pages, slots = -(-t.tokens // page_size), t.tokens + 2 * page_size

    def pool(role):
        if t.pick(True, False):
            return t.buffer(role, layers + 1, slots, heads, size)
        return t.buffer(role, heads, slots, layers + 1, size + 1)[..., 1:].transpose(0, 2)

    src, dst = ([pool(role) for _ in range(1 if "mla" in form else 2)] for role in either_way(t))
    (read, src_indices), (written, dst_indices) = (
        page_runs(t, slots, pages, page_size) for _ in range(2)
    )
    moved = slice(layers) if "all" in form else slice(1)
    for source, destination in zip(src, dst, strict=True):
        for s, d in zip(read, written, strict=True):
            destination[moved, d : d + page_size] = source[moved, s : s + page_size]
    buffers = [tensor if "all" in form else tensor[0] for tensor in interleaved(src, dst)]
    ignored = (layers, -5, -5) if "all" in form else ()
    function = getattr(sglang, f"transfer_kv_{form}")
    return function, *buffers, src_indices, dst_indices, "direct", page_size, -5, *ignored


@case(KERNELS)
def prefix_valid(t):
    block_size = t.pick(1, 4, 7)
    batch, width = -(-t.tokens // block_size), t.draw(1, 3) * t.head_size()
    rows = batch * block_size
    src = [t.buffer(BUFFER, rows, width + t.pick(0, 8, 3)) for _ in "kv"]
    dst = [t.buffer(CACHE, rows + 5, width + t.pick(0, 8, 3)) for _ in "kv"]
    lengths = [t.draw(-1, block_size + 1) for _ in range(batch)]
    slots = t.distinct(rows + 5, rows)
    for row in range(rows):
        if row % block_size >= lengths[row // block_size]:
            slots[row] = t.pick(-1, 2**30, 0)
            continue
        for source, destination in zip(src, dst, strict=True):
            destination[slots[row], :width] = source[row, :width]
    tables = t.indices(slots).view(batch, block_size), t.indices(lengths)
    size = t.dtype.itemsize
    strides = [tensor.shape[1] * size for tensor in src + dst]
    function = sglang.set_kv_buffer_prefix_valid_tiled
    return function, *src, *dst, *tables, *strides, block_size, width * size, 128


@case(KERNELS, ("func",), ("tiled",))
def move_in_place(t, form):
    slots = t.tokens + t.pick(1, 20, 2 * t.tokens + 1)
    buffers = [t.buffer(CACHE, slots, t.pick(1, 8) * t.head_size()) for _ in range(t.draw(1, 4))]
    targets = t.distinct(slots)
    sources = t.pick(t.repeating(slots), targets[1:] + targets[:1], targets)
    for buffer in buffers:
        buffer[targets] = buffer[sources]
    strides = t.indices([buffer[0].nbytes for buffer in buffers])
    lists = t.indices([*targets, 0, 0]), t.indices([*sources, -1, 10**9])
    # Too few tiles, and too low a bound, must not cut the move short.
    config = {"bytes_per_tile": 128, "byte_tiles": t.pick(1, 16), "num_warps": 4}
    function = getattr(sglang, f"copy_all_layer_kv_cache_{form}")
    return function, Table(buffers), strides, *lists, t.tokens, 8, config if form == "func" else 128


HICACHE = [
    (f"{layers}_layer{mla}{layouts}",)
    for layers, others in (("per", ("_pf_lf", "_ph_lf")), ("all", ("_lf_pf", "_lf_ph")))
    for mla in ("", "_mla")
    for layouts in ("", *others[: 1 if mla else 2])
]


@case(KERNELS, *HICACHE)
def hicache_kernel(t, form):
    layers, heads, size, page_size = t.draw(1, 4), t.draw(1, 3), t.head_size(), t.pick(1, 3, 16)
    pages = t.tokens // page_size + 2
    slots, layer = pages * page_size, t.draw(0, layers - 1)
    read, written = t.repeating(slots), t.distinct(slots)

    def pool(layout, role):
        """The argument, and a view of [pages, page_size, heads, size] for each layer."""
        if layout == "pf":
            tensor = t.buffer(role, pages, page_size, layers, heads, size)
            return tensor, tensor.unbind(2)
        if layout == "ph":
            tensor = t.buffer(role, pages, heads, page_size, layers, size)
            return tensor, tensor.transpose(1, 2).unbind(3)
        tensors = [t.buffer(role, pages, page_size, heads, size) for _ in range(layers)]
        return Table(tensors) if "all" in form else tensors[layer], tensors

    layouts = form.split("_")[-2:] if form.endswith(("_lf", "_pf", "_ph")) else ("lf", "lf")
    roles = (CACHE, BUFFER) if "all" in form else (BUFFER, CACHE)
    buffers = []
    for _ in range(1 if "mla" in form else 2):
        (src, sources), (dst, destinations) = map(pool, layouts, roles)
        buffers += [src, dst]
        for number in range(layers) if "all" in form else [layer]:
            destinations[number][split(written, page_size)] = sources[number][
                split(read, page_size)
            ]

    item = heads * size * t.dtype.itemsize
    sizes = [item] if layouts == ("lf", "lf") else [item, layers * item]
    if "all" in form:
        sizes.append(layers)
    elif layouts[0] != "lf":
        sizes.insert(0, layer)
    if "ph" in layouts:
        sizes += [page_size, heads]
    function = getattr(sglang_hicache, f"transfer_kv_{form}")
    return function, *buffers, t.indices(read), t.indices(written), *sizes


def split(slots, page_size):
    slots = torch.tensor(slots, dtype=torch.int64)
    return slots // page_size, slots % page_size


@case(DIRECT)
def hicache_direct(t):
    slots, widths = t.tokens + 4, [t.head_size() for _ in range(t.draw(1, 9))]
    src, dst = ([t.buffer(role, slots, 2, width) for width in widths] for role in either_way(t))
    read, written = t.repeating(slots), t.repeating(slots)
    for source, destination in zip(src, dst, strict=True):
        for s, d in zip(read, written, strict=True):
            destination[d] = source[s]
    return sglang_hicache.transfer_kv_direct, src, dst, t.indices(read), t.indices(written), 1


@case(DIRECT, ("per_layer_direct_pf_lf",), ("all_layer_direct_lf_pf",))
def hicache_pages(t, form):
    loads = form.endswith("lf")
    layers, page_size, size, planes = t.draw(1, 3), t.pick(1, 3, 16), t.head_size(), t.pick(1, 2)
    first = t.draw(0, 2) if loads else 0
    count = -(-t.tokens // page_size)
    slots = (count + 2) * page_size
    pools = [t.buffer(BUFFER, count + 2, first + layers, page_size, 2, size) for _ in range(planes)]
    flat = [t.buffer(CACHE, slots, 2, size) for _ in range(planes * layers)]
    (paged_starts, paged_indices), (starts, indices) = (
        page_runs(t, slots, count, page_size) for _ in range(2)
    )
    for number, tensor in enumerate(flat):
        for paged_start, start in zip(paged_starts, starts, strict=True):
            page = pools[number // layers][paged_start // page_size, first + number % layers]
            rows = tensor[start : start + page_size]
            rows.copy_(page) if loads else page.copy_(rows)
    function = getattr(sglang_hicache, f"transfer_kv_{form}")
    if loads:
        return function, pools, flat, paged_indices, indices, first, page_size
    return function, flat, pools, indices, paged_indices, page_size


def exchange(direction, rows, pages, slots):
    """`rows` is [tokens, row], and `pages` is [blocks, block_size, ...]."""
    tokens = [token for token, slot in enumerate(slots) if slot >= 0]
    where = split([slots[token] for token in tokens], pages.shape[1])
    if direction == TransferDirection.H2D:
        pages[where] = rows[tokens].view(len(tokens), *pages.shape[2:])
    else:
        rows[tokens] = pages[where].flatten(1)


def engine_layer(t, number, blocks, block_size, heads, size, padding=0):
    """One layer in a format, and a view of [blocks, block_size, heads, size] for each plane."""
    name = EngineKVFormat(number or 1).name
    inner = (heads, block_size, size) if "NH_BS" in name else (block_size, heads, size)
    if "X_TWO_NB" in name:
        tensor = t.buffer(CACHE, 2, blocks, *inner)
        planes = tensor.unbind(0)
    elif "NB_TWO" in name:
        tensor = t.buffer(CACHE, blocks, 2, *inner)
        planes = tensor.unbind(1)
    else:
        tensor = t.buffer(CACHE, blocks, 1 + padding, *inner)[:, 0]
        planes = [tensor]
    return tensor, [plane.transpose(1, 2) if "NH_BS" in name else plane for plane in planes]


def lmcache_setting(t):
    block_size = t.pick(1, 3, 16)
    blocks = t.tokens // block_size + 2
    slots = t.with_holes(t.distinct(blocks * block_size))
    return t.pick(*TransferDirection), blocks, block_size, slots


def engine_device(t):
    return torch.device("cuda" if t.memories[CACHE] == "cuda" else "cpu")


@case(KERNELS, *[(number,) for number in (0, 1, 2, 3, 5, 6, 7, 10, 11, 12, 13)])
def lmcache_multi_layer(t, number):
    direction, blocks, block_size, slots = lmcache_setting(t)
    heads, size, skipped = t.draw(1, 3), t.head_size(), t.pick(0, 0, 1, t.tokens + 1)
    padding = t.pick(0, 2) if number == 3 or number >= 10 else 0
    width = 2 * size if number >= 10 else size
    layers = [
        engine_layer(t, number, blocks, block_size, heads, width, padding)
        for _ in range(t.draw(1, 3))
    ]
    key_value = t.buffer(BUFFER, len(layers[0][1]), len(layers), t.tokens, heads * width)
    for layer, (_, planes) in enumerate(layers):
        for plane, pages in enumerate(planes):
            exchange(direction, key_value[plane, layer, skipped:], pages, slots[skipped:])
    return (
        *(lmcache.multi_layer_kv_transfer, key_value, Table([tensor for tensor, _ in layers])),
        *(t.indices(slots), engine_device(t), blocks * block_size, direction),
        EngineKVFormat(number),
        0 if number in (3, 5) and not padding else block_size,
        *(size, skipped, layers[0][0].stride(0) if padding else 0),
    )


@case(KERNELS)
def lmcache_indexer(t):
    direction, blocks, block_size, slots = lmcache_setting(t)
    layers = [t.buffer(CACHE, blocks, block_size * 132, dtype=torch.uint8) for _ in range(2)]
    key_value = t.buffer(BUFFER, 1, 2, t.tokens, 132, dtype=torch.uint8)
    for rows, layer in zip(key_value[0], layers, strict=True):
        values, scales = layer.split([block_size * 128, block_size * 4], dim=1)
        exchange(direction, rows[:, :128], values.view(blocks, block_size, 128), slots)
        exchange(direction, rows[:, 128:], scales.view(blocks, block_size, 4), slots)
    return (
        *(lmcache.multi_layer_kv_transfer, key_value, Table(layers), t.indices(slots)),
        *(engine_device(t), blocks * block_size, direction, EngineKVFormat(14), block_size),
    )


@case(KERNELS, (4,), (5,), (9,))
def lmcache_unilateral(t, number):
    direction, blocks, block_size, slots = lmcache_setting(t)
    planes, layers, width = 1 if number == 5 else 2, t.draw(1, 3), 2 * t.head_size()
    caches = [t.buffer(CACHE, blocks, block_size, width) for _ in range(planes * layers)]
    key_value = t.buffer(BUFFER, planes, layers, t.tokens, width)
    for rows, pages in zip(key_value.flatten(0, 1), caches, strict=True):
        exchange(direction, rows, pages, slots)
    return (
        *(lmcache.multi_layer_kv_transfer_unilateral, key_value, Table(caches), t.indices(slots)),
        *(engine_device(t), blocks * block_size, direction, EngineKVFormat(number)),
    )


def layer_buffer(t, width):
    """A buffer that is longer than it need be, whether it is token-major, and its planes."""
    if t.pick(True, False):
        buffer = t.buffer(BUFFER, t.tokens + 2, 2, width)
        return buffer, True, buffer.unbind(1)
    buffer = t.buffer(BUFFER, 2, t.tokens + 2, width + 8)[..., :width]
    return buffer, False, buffer.unbind(0)


@case(KERNELS, *[(number,) for number in (1, 2, 3, 6, 7)])
def lmcache_single_layer(t, number):
    direction, blocks, block_size, slots = lmcache_setting(t)
    heads, size = 1 if number == 3 else t.draw(1, 3), t.head_size()
    engine, planes = engine_layer(t, number, blocks, block_size, heads, size, t.pick(0, 1))
    buffer, token_major, rows = layer_buffer(t, heads * size)
    for plane, pages in enumerate(planes):
        exchange(direction, rows[plane], pages, slots)
    tensors = (rows[0], engine[:, :, 0]) if number == 3 else (buffer, engine)
    function = lmcache.single_layer_kv_transfer
    return function, *tensors, t.indices(slots), direction, EngineKVFormat(number), token_major


@case(KERNELS)
def lmcache_sgl(t):
    direction, blocks, block_size, slots = lmcache_setting(t)
    heads, size = t.draw(1, 3), t.head_size()
    caches = [t.buffer(CACHE, blocks, block_size, heads, size) for _ in "kv"]
    buffer, token_major, planes = layer_buffer(t, heads * size)
    for rows, pages in zip(planes, caches, strict=True):
        exchange(direction, rows, pages, slots)
    function = lmcache.single_layer_kv_transfer_sgl
    return function, buffer, *caches, t.indices(slots), direction, token_major


@case(KERNELS, ("load_and_reshape_flash",), ("reshape_and_cache_back_flash",))
def lmcache_flash(t, name):
    _, blocks, block_size, slots = lmcache_setting(t)
    heads, size, layer = t.draw(1, 3), t.head_size(), t.draw(0, 2)
    caches = [t.buffer(CACHE, blocks, block_size, heads, size) for _ in "kv"]
    key_value = t.buffer(BUFFER, 2, 3, t.tokens + 1, heads * size)
    direction = TransferDirection.D2H if name.startswith("load") else TransferDirection.H2D
    for rows, pages in zip(key_value[:, layer], caches, strict=True):
        exchange(direction, rows, pages, slots)
    return getattr(lmcache, name), key_value, *caches, t.indices(slots), layer


@case(KERNELS)
def lmcache_memcpy(t):
    direction = t.pick(*TransferDirection)
    roles = (BUFFER, CACHE) if direction == TransferDirection.H2D else (CACHE, BUFFER)
    src, dest = (t.buffer(role, 5 * t.tokens + 1, dtype=torch.uint8) for role in roles)
    dest[:-1] = src[:-1]
    addresses = t.actual(dest).data_ptr(), t.actual(src).data_ptr()
    chunks = t.draw(0, 100), t.pick(16, 64, 2**26)
    return lmcache.lmcache_memcpy_async, *addresses, 5 * t.tokens, direction, *chunks


def page_table(t, page_size):
    """The pool's pages, where each token goes, and the two groups of index arguments."""
    requests = t.draw(1, 4)
    owned = t.tokens // page_size + 1
    pages = t.distinct(requests * owned + 2, requests * owned)
    batch, positions = split(t.distinct(requests * owned * page_size), owned * page_size)
    where = torch.tensor(pages)[batch * owned + positions // page_size], positions % page_size
    rows = t.indices(batch.tolist()), t.indices(positions.tolist())
    starts = [request * owned for request in range(requests + 1)]
    table = t.indices(pages), t.indices(starts), t.indices([-9] * requests)
    return len(pages) + 2, where, rows, table


@case(KERNELS, ("NHD",), ("HND",))
def flashinfer_append(t, layout):
    page_size, heads, size = t.pick(1, 3, 16), t.draw(1, 3), t.head_size()
    pages, where, rows, table = page_table(t, page_size)
    _, *new = t.buffer(BUFFER, t.tokens, 3, heads, size).unbind(1)
    inner = (page_size, heads) if layout == "NHD" else (heads, page_size)
    if t.pick(True, False):
        cache = t.buffer(CACHE, pages, 2, *inner, size)
        parts = cache.unbind(1)
    else:
        new[1] = new[1][..., : t.pick(size, (size + 1) // 2)]
        cache = parts = tuple(t.buffer(CACHE, pages, *inner, part.shape[2]) for part in new)
    for part, values in zip(parts, new, strict=True):
        (part if layout == "NHD" else part.transpose(1, 2))[where] = values
    if page_size == 1 and t.pick(True, False):
        axis = -3 if layout == "NHD" else -2
        fused = isinstance(cache, torch.Tensor)
        cache = cache.squeeze(axis) if fused else tuple(part.squeeze(axis) for part in cache)
    return flashinfer.append_paged_kv_cache, *new, *rows, cache, *table, layout


@case(KERNELS)
def flashinfer_append_mla(t):
    page_size, widths = t.pick(1, 3, 64), t.pick([512, 64], [33, 3])
    pages, where, rows, table = page_table(t, page_size)
    new = [t.buffer(BUFFER, t.tokens, width) for width in widths]
    caches = t.buffer(CACHE, pages, page_size, sum(widths)).split(widths, dim=2)
    for cache, values in zip(caches, new, strict=True):
        cache[where] = values
    return flashinfer.append_paged_mla_kv_cache, *new, *rows, *caches, *table


@case(KERNELS)
def flashinfer_offsets(t):
    block_size, strides = t.pick(2, 3, 16), t.pick((16, 1), (2**30 + 1, 4096))
    lengths = [t.pick(0, t.tokens, 20 * t.tokens) for _ in range(t.draw(1, 4))]
    pages, page_starts, starts = [], [0], [1]
    for length in lengths:
        pages += t.repeating(1000, -(-length // block_size))
        page_starts.append(len(pages))
        starts.append(starts[-1] + length + t.pick(0, 3))
    offsets = t.buffer(CACHE, starts[-1], dtype=t.pick(torch.int32, torch.int64))
    for first, start, length in zip(page_starts, starts, lengths, strict=False):
        q = torch.arange(length)
        page = torch.tensor(pages, dtype=torch.int64)[first + q // block_size]
        offsets[start : start + length] = page * strides[0] + q % block_size * strides[1]
    return (
        flashinfer.block_sparse_indices_to_vector_sparse_offsets,
        *(t.indices(pages), t.indices(page_starts), offsets, t.indices(starts), t.indices(lengths)),
        *(*strides, block_size),
    )
