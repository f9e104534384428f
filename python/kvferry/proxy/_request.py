"""A client's request, and what each server is asked for it."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping
from typing import Any

_PASSED_HEADERS = ("Authorization", "X-Request-Id", "traceparent", "tracestate")
# The rest of a request decides its prompt or its first token, and must reach both servers alike.
_LENGTHS = ("max_tokens", "max_completion_tokens")
_BY_SERVER = (
    *(*_LENGTHS, "min_tokens", "n", "seed", "stream", "stream_options"),
    *("custom_params", "return_tokens_as_token_ids"),
)
_NOT_THE_CLIENTS = (
    *("kv_transfer_params", "ec_transfer_params"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
)


def passed_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in _PASSED_HEADERS if name in headers}


class Request:
    def __init__(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> None:
        self.path = path
        # The id is in every event, whichever server it comes from.
        self.headers = {
            "Content-Type": "application/json",
            "X-Request-Id": secrets.token_hex(16),
            **passed_headers(headers),
        }

        # vLLM gives `vllm_xargs` to the connector too.
        for holder in (body, body.get("vllm_xargs")):
            if isinstance(holder, dict):
                for key in _NOT_THE_CLIENTS:
                    holder.pop(key, None)
        self._own = {key: body.pop(key) for key in _BY_SERVER if key in body}
        # The servers take 3.0 and "3" for 3.
        if re.fullmatch(r"\s*\+?\d{1,9}(\.0*)?\s*", count := str(self._own.get("n")), re.ASCII):
            self._own["n"] = int(float(count))
        self._shared = json.dumps(body, separators=(",", ":")).encode()[1:-1]

        prompts = _count(body.get("prompt")) + _count(body.get("prompt_embeds"))
        self.is_one_prompt = prompts <= 1 and not body.get("use_beam_search")
        self.has_choices = self._own.get("n") not in (None, 1)
        # By identity, as 0 is a count and False is not.
        self.has_logprobs = all(body.get("logprobs") is not no for no in (None, False))
        self.has_prompt_logprobs = self.has_logprobs and bool(body.get("echo"))
        self.may_start_early = (
            self._own.get("stream") is True
            and not self.has_choices
            and all(self._own.get(key) not in (0, 1) for key in _LENGTHS)
            and not body.get("echo")
            and body.get("prompt_logprobs") is None
        )
        """Whether the prefill server can give the reply's first event."""
        # A stream that goes on holds back what may become a stop string or a parser's marker. One
        # that ends with its first token would not.
        self.early_tokens = 2 if body.get("stop") or path != "/v1/completions" else 1
        """How many tokens the prefill server generates for that."""
        self.session: bytes | None = None
        """Names the chat that this is a turn of, among those of the client's key."""
        if body.get("session_id") and self.is_one_prompt and not self.has_choices:
            name = json.dumps([self.headers.get("Authorization"), body["session_id"]])
            self.session = hashlib.sha256(name.encode()).digest()
        self._samples = body.get("temperature") != 0

    @property
    def size(self) -> int:
        return len(self._shared)

    def share_a_seed(self) -> None:
        """Has both servers draw the same first token, unless their logits differ at a near tie."""
        if self._samples and self._own.get("seed") in (None, -1):
            self._own["seed"] = secrets.randbits(63)

    def for_prefill(self, params: dict[str, Any], streams: bool) -> bytes:
        own: dict[str, Any] = {"max_tokens": 1}
        if streams:
            count = self.early_tokens
            own = self._own | {key: count for key in _LENGTHS if key in self._own}
            own["max_tokens"] = count
            if isinstance(least := own.get("min_tokens"), int):
                own["min_tokens"] = min(least, count)
        params = {"do_remote_decode": True, "do_remote_prefill": False, "standing": True, **params}
        return self._body(own, params)

    def for_decode(self, params: dict[str, Any] | None) -> bytes:
        if params and params.get("standing") and self.has_choices:
            params = params | {"choices": self._own["n"]}
        if self.session is not None:
            params = (params or {}) | {"keep_history": True}
        return self._body(self._own, params)

    def for_one_token(self, fields: dict[str, Any]) -> bytes:
        """For a prefill server whose reply the client never sees."""
        kept: dict[str, Any] = {
            key: self._own[key] for key in ("seed", "custom_params") if key in self._own
        }
        at_least = {"min_tokens": 1} if self._own.get("min_tokens") else {}
        return self._with({**kept, **at_least, "max_tokens": 1}, fields)

    def for_whole_reply(self, fields: dict[str, Any]) -> bytes:
        return self._with(self._own, fields)

    def _body(self, own: dict[str, Any], params: dict[str, Any] | None) -> bytes:
        return self._with(own, {"kv_transfer_params": params})

    def _with(self, own: dict[str, Any], fields: dict[str, Any]) -> bytes:
        merged = own | fields
        if "custom_params" in fields and isinstance(own.get("custom_params"), dict):
            merged["custom_params"] = own["custom_params"] | fields["custom_params"]
        # A long prompt takes a millisecond to encode, so that is done once.
        rest = json.dumps(merged).encode()[1:]
        return b"{" + self._shared + (b"," if self._shared else b"") + rest


def _count(prompts: object) -> int:
    # A list of numbers is the tokens of one prompt.
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        return len(prompts)
    return int(bool(prompts))
