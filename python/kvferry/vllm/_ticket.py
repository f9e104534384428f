"""What ties a decode request to its prefill: an id in `kv_transfer_params`, and a digest.

`kv_transfer_params` comes from an HTTP client. The decode side finds its offer by an id that
cannot be guessed. Addresses come from the configuration, and the digest from the sender.
"""

import json
import re
import secrets
from typing import Any

from kvferry._serving import handover

_TRANSFER_ID = re.compile(r"[\w.-]{0,64}\.kvferry-[0-9a-f]{32}", re.ASCII)
_INSTANCE = re.compile(r"[ -~]{1,256}")


def new_transfer_id(request_id: str) -> str:
    return handover.transfer_id(request_id, secrets.token_hex(16))


def standing_id(transfer_id: str) -> str:
    """Names the standing offer of a hand-over's blocks, for other choices and for retries."""
    return f"{transfer_id}.standing"


def hold_id(transfer_id: str) -> str:
    """Names an empty hand-over, with which that standing offer ends.

    No taker can extend or withdraw a standing offer, but any can do so to a hand-over.
    """
    return f"{transfer_id}.hold"


def open_ids(transfer_id: str, stands: bool) -> list[str]:
    """What to extend to keep an offer, or to cancel to end it."""
    return [transfer_id, hold_id(transfer_id)] if stands else [transfer_id]


def asks(params: object, flag: str) -> bool:
    return isinstance(params, dict) and bool(params.get(flag))


def transfer_id_in(params: dict[str, Any]) -> str | None:
    value = params.get("remote_request_id")
    is_ours = isinstance(value, str) and _TRANSFER_ID.fullmatch(value)
    return value if is_ours else handover.routed_id(params)


def sender_in(params: dict[str, Any]) -> str | None:
    """The name of an instance, which is no address."""
    value = params.get("remote_engine_id")
    return value if isinstance(value, str) and _INSTANCE.fullmatch(value) else None


def choices_in(params: dict[str, Any]) -> int:
    value = params.get("choices")
    return value if type(value) is int and value > 0 else 1


def first_token_in(params: object, vocabulary: int) -> int | None:
    token = params.get("first_token") if isinstance(params, dict) else None
    return token if type(token) is int and 0 <= token < vocabulary else None


def params_for_decode(
    transfer_id: str | None, num_tokens: int, instance: str, tp_size: int, hosts_coordinator: bool
) -> dict[str, Any]:
    """Has the keys that the routers of vLLM's NIXL connector look for."""
    return {
        "do_remote_prefill": transfer_id is not None,
        "do_remote_decode": False,
        "remote_request_id": transfer_id,
        "remote_engine_id": instance,
        "remote_num_tokens": num_tokens,
        "remote_block_ids": [],
        "remote_host": None,
        "remote_port": None,
        "tp_size": tp_size,
        "hosts_coordinator": hosts_coordinator,
    }


def prompt_digests(request: Any, num_tokens: int, media: list[str] | None) -> tuple[bytes, ...]:
    """Each covers all that decides the KV of a request's first tokens, but for its adapter.

    One knows media by vLLM's ids, and another by the digests in `media`.
    """
    features = request.mm_features
    places = [(feature.mm_position.offset, feature.mm_position.length) for feature in features]
    is_token = request.prompt_is_token_ids and request.prompt_is_token_ids[:num_tokens]
    tokens = request.all_token_ids[:num_tokens]
    if not (features or is_token) and request.prompt_embeds is None:
        return (handover.digest(tokens),)
    others = [json.dumps([places, is_token]).encode()]
    if request.prompt_embeds is not None:
        others.append(request.prompt_embeds[:num_tokens].double().cpu().numpy().tobytes())
    text = handover.digest(tokens, *others)
    # `identifier` may have the adapter's path in it.
    namings = [["ids", *(feature.mm_hash or feature.identifier for feature in features)]]
    if media:
        namings.append(["contents", *media])
    return tuple(handover.digest((), text, json.dumps(naming).encode()) for naming in namings)
