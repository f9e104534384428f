"""What ties a decode request to its prefill: an id to meet by, and a payload to check.

Without the check, a client could have one prompt's cache used, and kept, under another's name.
"""

import array
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any


def transfer_id(name: str, unique: str) -> str:
    """Starts like the name, so that an operator can tell which request it is."""
    legible = re.sub(r"[^\w.-]", "_", name[:64], flags=re.ASCII)
    return f"{legible}.kvferry-{unique}"


def routed_id(params: dict[str, Any]) -> str | None:
    """The id of a hand-over that a router has named to both servers, by `transfer_id`."""
    name = params.get("transfer_id")
    if not (isinstance(name, str) and name):
        return None
    return transfer_id(name, hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32])


def digest(tokens: Sequence[int], *others: bytes) -> bytes:
    """`others` is whatever else decides the tokens' cache. A plain text has none."""
    total = hashlib.sha256()
    for part in (array.array("q", tokens).tobytes(), *others):
        total.update(len(part).to_bytes(8, "little"))
        total.update(part)
    return total.digest()


def payload(
    digests: Sequence[bytes], adapter: str = "", first_token: dict[str, Any] | None = None
) -> bytes:
    """
    Args:
        digests: Any one of them identifies the prompt.
        adapter: A fingerprint, or empty.
        first_token: For a decode server that does not compute the prompt's last token. "id" is
            the token that was sampled after it, and an engine may add keys of its own.
    """
    prompt = " ".join(f"{digest.hex()}/{adapter}" for digest in digests)
    return f"{prompt}\n{json.dumps(first_token)}".encode()


def agree(ours: bytes, theirs: bytes | None) -> bool:
    own, other = (set(text.partition(b"\n")[0].split()) for text in (ours, theirs or b""))
    return not own.isdisjoint(other)


def first_token_in(payload: bytes) -> dict[str, Any] | None:
    found: dict[str, Any] | None = json.loads(payload.partition(b"\n")[2])
    return found
