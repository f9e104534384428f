"""One client's request to a pair in which SGLang prefills, decodes, or does both.

The decode server makes the whole reply, and the hand-over follows its custom. vLLM's takes all of a
prompt but the last token, and computes that. SGLang's takes the whole prompt and the first token.
"""

import asyncio
import contextlib
import json
import logging
import secrets
from typing import Any

from aiohttp import web

from kvferry.proxy._events import Stream
from kvferry.proxy._fleet import Failure, Fleet, error_body
from kvferry.proxy._relay import ATTEMPTS, Relay
from kvferry.proxy._request import Request

_log = logging.getLogger("kvferry.proxy")


class SglangExchange(Relay):
    def __init__(
        self, fleet: Fleet, request: Request, client: web.Request, prefill: str, decode: str
    ) -> None:
        """`prefill` and `decode` name the engines."""
        super().__init__(fleet, request, client)
        self._vllm_prefills, self._vllm_decodes = prefill == "vllm", decode == "vllm"
        self._prefilling: asyncio.Task[bytes] | None = None
        self._unclaimed: str | None = None
        """The name of a hand-over that no decode server is known to have taken."""

    async def _try_servers(self) -> None:
        request = self._request
        if not self._vllm_decodes and (
            not request.is_one_prompt or request.has_choices or request.has_prompt_logprobs
        ):
            cause = (
                "an SGLang decode server takes one prompt, one choice, and no echo with logprobs"
            )
            raise Failure(400, error_body(400, cause))
        for attempt in range(1, 1 + ATTEMPTS):
            try:
                # One offer is for one prompt.
                return await (self._hand_over() if request.is_one_prompt else self._decode({}))
            except Failure as error:
                if error.is_final or self._decoding or attempt == ATTEMPTS:
                    raise
                _log.warning("Request %r failed: %s", request.headers["X-Request-Id"], error)
            self._abandon()

    async def _hand_over(self) -> None:
        self._unclaimed = name = secrets.token_hex(16)
        if self._vllm_prefills:
            params = {"do_remote_decode": True, "transfer_id": name, "whole_prompt": True}
            fields = {"kv_transfer_params": params, "return_tokens_as_token_ids": True}
        else:
            fields = _for_sglang(name, leave_last_token=self._vllm_decodes)
        self._prefilling = prefilling = asyncio.create_task(self._prefill(fields))

        if self._vllm_decodes:
            fields = {"kv_transfer_params": {"do_remote_prefill": True, "transfer_id": name}}
        elif self._vllm_prefills and self._request.has_logprobs:
            # vLLM does not show a connector the first token's. SGLang takes them only as a text.
            fields = _for_sglang(name, logprobs=json.dumps(_logprobs_in(await prefilling)))
        else:
            fields = _for_sglang(name)
        decoding = asyncio.create_task(self._decode(fields))
        try:
            await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
            if not decoding.done() and self._response is None:
                # Without the prefill, the decode server would wait in vain.
                prefilling.result()
            await decoding
        finally:
            decoding.cancel()

    async def _prefill(self, fields: dict[str, Any]) -> bytes:
        request, fleet = self._request, self._fleet
        body = request.for_one_token(fields)
        async with fleet.call(
            fleet.prefill, self._failed, request.path, request.headers, body, load=request.size
        ) as (_, reply):
            return bytes(await reply.read())

    async def _decode(self, fields: dict[str, Any]) -> None:
        request, fleet = self._request, self._fleet
        body = request.for_whole_reply(fields)
        call = fleet.call(fleet.decode, self._failed, request.path, request.headers, body)
        async with call as (_, reply):
            if reply.content_type != "text/event-stream":
                self._response = web.Response(
                    body=await reply.read(), content_type=reply.content_type
                )
                self._unclaimed = None
                return
            stream = Stream(reply)
            head = await stream.head()
            head[-1].raise_if_error()
            self._unclaimed, self._decoding = None, True
            await self._write(b"".join(event.raw for event in head))
            async for events in stream.rest():
                await self._write(events)

    def _abandon(self) -> None:
        if (task := self._prefilling) is not None:
            self._prefilling = None
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log it
        # SGLang prefills only once the pages are reserved, and stops when the proxy hangs up.
        if self._unclaimed is not None and self._vllm_prefills:
            self._fleet.in_background(self._release(self._unclaimed))
        self._unclaimed = None

    async def _release(self, name: str) -> None:
        """Frees an offer whose request may never have reached a decode server's scheduler."""
        body = json.dumps(
            {"prompt": [1], "max_tokens": 1, **_for_sglang(name, release=True)}
        ).encode()
        fleet = self._fleet
        with contextlib.suppress(Failure):
            async with fleet.call(
                fleet.decode, set(), "/v1/completions", self._request.headers, body
            ):
                pass


def _for_sglang(name: str, **params: Any) -> dict[str, Any]:
    """SGLang wants a room and an address. Its back end goes by the name, which has 128 bits."""
    return {
        "bootstrap_host": "kvferry-proxy",
        "bootstrap_port": 1,
        "bootstrap_room": 1 + secrets.randbits(62),
        "custom_params": {"kvferry": {"transfer_id": name, **params}},
    }


def _logprobs_in(reply: bytes) -> list[tuple[int, float]]:
    """Of the sampled and the likeliest first tokens, which vLLM has named `token_id:N`."""
    try:
        found = json.loads(reply)["choices"][0]["logprobs"]
        if "content" in found:
            first = found["content"][0]
            pairs = [
                (entry["token"], entry["logprob"]) for entry in (first, *first["top_logprobs"])
            ]
        else:
            sampled = found["tokens"][0], found["token_logprobs"][0]
            pairs = [sampled, *(found["top_logprobs"][0] or {}).items()]
        return [(int(token.removeprefix("token_id:")), figure) for token, figure in pairs]
    except (AttributeError, LookupError, TypeError, ValueError):
        cause = "the prefill server's reply has no log-probabilities"
        raise Failure(502, error_body(502, cause)) from None
