"""One client's request to vLLM servers, from the calls to both to the reply's last byte.

The decode server always makes the whole reply, so its text, stop strings, parsers and counts are a
single server's. The prefill server's first event is the same, and only comes sooner. In the rare
case that the two differ, the decode server is asked again and told which token to begin with.
"""

import asyncio
import contextlib
import json
import logging
import re
import secrets
import time
from typing import Any, NamedTuple

from aiohttp import web

from kvferry.proxy._events import Event, Stream
from kvferry.proxy._fleet import Failure, Fleet, Server, error_body
from kvferry.proxy._relay import ATTEMPTS, Relay
from kvferry.proxy._request import Request

_log = logging.getLogger("kvferry.proxy")

_ASK_AGAIN_S = 60.0
_PARAMS = re.compile(rb'[,{] ?"kv_transfer_params": ?(?={)')


class _Diverged(Exception):
    """The decode server's reply does not begin with what the client has."""


class _Offer(NamedTuple):
    server: Server
    params: dict[str, Any]
    """Of that prefill server's reply."""


class Exchange(Relay):
    def __init__(self, fleet: Fleet, request: Request, client: web.Request, in_turn: bool) -> None:
        super().__init__(fleet, request, client)
        self._in_turn_only = in_turn
        self._prefilling: asyncio.Task[_Offer] | None = None
        self._unclaimed: dict[str, Any] | None = None
        """The parameters of an offer that no decode server is known to have taken."""
        self._sent_early: Event | None = None
        self._first_token: int | None = None

    async def _try_servers(self) -> None:
        standing: dict[str, Any] | None = None
        for attempt in range(1, 1 + ATTEMPTS):
            try:
                if not self._request.is_one_prompt:
                    # One offer is for one prompt.
                    return await self._decode(None)
                if standing is not None:
                    return await self._take(standing | {"retry": True})
                if attempt > 1:
                    # So the request holds no blocks on one server while it waits for the other.
                    return await self._in_turn({})
                history = self._fleet.sessions.for_prefill(self._request.session)
                # Choices on other data-parallel engines fetch, which cannot wait for a prefill.
                in_turn = self._in_turn_only or self._request.has_choices
                return await (self._in_turn if in_turn else self._at_once)(history)
            except _Diverged:
                failure = Failure(502, error_body(502, "the servers disagree on the first token"))
            except Failure as error:
                if error.is_final or self._decoding:
                    raise
                _log.warning("Request %r failed: %s", self._request.headers["X-Request-Id"], error)
                failure = error
            if attempt == ATTEMPTS:
                break
            offer = await self._offer()
            if self._sent_early is not None and self._first_token is None:
                self._first_token = offer.params.get("sampled_token") if offer else None
                if self._first_token is None:
                    break
            standing = offer.params if offer and await self._stands(offer) else None
            if standing is None:
                self._abandon()
        raise failure

    async def _in_turn(self, history: dict[str, Any]) -> None:
        self._prefilling = asyncio.create_task(self._prefill(history, None))
        await self._take((await self._prefilling).params)

    async def _take(self, params: dict[str, Any]) -> None:
        self._unclaimed = params or None
        forced = {} if self._first_token is None else {"first_token": self._first_token}
        await self._decode(params | forced or None)

    async def _at_once(self, history: dict[str, Any]) -> None:
        name = {"transfer_id": secrets.token_hex(16)}
        self._unclaimed = {"do_remote_prefill": True, "do_remote_decode": False, **name}
        self._unclaimed["standing"] = True
        early = None
        if self._request.may_start_early:
            self._ask_decode_servers()
            if any(server.takes_first_token for server in self._fleet.decode):
                self._request.share_a_seed()
                early = asyncio.get_running_loop().create_future()
        self._prefilling = prefilling = asyncio.create_task(self._prefill(name | history, early))
        decoding = asyncio.create_task(self._decode(self._unclaimed, early))
        try:
            await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
            waiting = not decoding.done() and self._response is None
            if waiting and (error := prefilling.exception()):
                # The decode server would wait in vain. If the fault is the request's, the next
                # attempt shows that, without the second token that may have been the cause.
                raise Failure(502, error_body(502, f"prefill failed: {error}"))
            await decoding
        finally:
            decoding.cancel()

    async def _prefill(
        self, params: dict[str, Any], early: "asyncio.Future[list[Event]] | None"
    ) -> _Offer:
        """Gives `early` the first events, if they will do."""
        request, fleet = self._request, self._fleet
        body = request.for_prefill(params, streams=early is not None)
        async with fleet.call(
            fleet.prefill, self._failed, request.path, request.headers, body, load=request.size
        ) as (server, reply):
            if early is None:
                return _Offer(server, _params_in(await reply.read()))
            stream = Stream(reply)
            head = await stream.head()
            event = head[-1]
            if request.early_tokens == 1:
                head[-1] = event.going_on()
            if head[-1].is_plain_text:
                early.set_result(head)
            found: dict[str, Any] = {}
            while b"[DONE]" not in event.raw[:12]:
                event.raise_if_error()
                found = event.data.get("kv_transfer_params") or found
                event = await stream.next()
            await reply.read()
            return _Offer(server, found)

    async def _decode(
        self, params: dict[str, Any] | None, early: "asyncio.Future[list[Event]] | None" = None
    ) -> None:
        request, fleet = self._request, self._fleet
        servers = fleet.decode
        if self._sent_early is not None:
            servers = [s for s in servers if s.takes_first_token is not False] or servers
        async with fleet.call(
            servers, self._failed, request.path, request.headers, request.for_decode(params)
        ) as (server, reply):
            if reply.content_type != "text/event-stream":
                body = self._without_history(await reply.read())
                self._response = web.Response(body=body, content_type=reply.content_type)
                self._note_claim()
                return
            stream = Stream(reply)
            head = await self._head_of(stream, early if server.takes_first_token else None)
            head[-1].raise_if_error()
            self._note_claim()
            if self._sent_early is None:
                first = b"".join(event.raw for event in head)
            elif (rest := head[-1].after(self._sent_early)) is not None:
                first = rest
            else:
                if self._first_token is not None:
                    server.forget()
                    self._failed.add(server)
                raise _Diverged
            await self._pass_on(first)
            async for events in stream.rest():
                await self._pass_on(events)

    async def _pass_on(self, events: bytes) -> None:
        self._decoding |= bool(events)
        await self._write(self._without_history(events))

    def _note_claim(self) -> None:
        """Choices that data parallelism has spread cannot tell when the last has loaded."""
        if not (self._request.has_choices and (self._unclaimed or {}).get("standing")):
            self._unclaimed = None

    def _without_history(self, text: bytes) -> bytes:
        """Keeps a reply's parameters for the next turn. A quote within a string is escaped."""
        session = self._request.session
        if session is None or not (found := _PARAMS.search(text)):
            return text
        after = text[found.end() :].decode()
        params, end = json.JSONDecoder().raw_decode(after)
        self._fleet.sessions.note(session, params)
        return text[: found.end()] + b"null" + after[end:].encode()

    async def _head_of(
        self, stream: Stream, early: "asyncio.Future[list[Event]] | None"
    ) -> list[Event]:
        """The decode server has accepted the request, so the prefill server's may go first."""
        if early is None:
            return await stream.head()
        reading = asyncio.create_task(stream.head())
        try:
            await asyncio.wait([reading, early], return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():
                self._sent_early = early.result()[-1]
                await self._write(b"".join(event.raw for event in early.result()))
            return await reading
        finally:
            reading.cancel()

    async def _offer(self) -> _Offer | None:
        """Waits for the end of the prefill server's reply."""
        with contextlib.suppress(Failure):
            return await self._prefilling if self._prefilling else None
        return None

    async def _stands(self, offer: _Offer) -> bool:
        """A decode server may have released it, or its own server may have died since."""
        if self._unclaimed is not None and offer.params.get("standing"):
            question = {"describe": True, "remote_request_id": offer.params["remote_request_id"]}
            with contextlib.suppress(Failure):
                reply = await self._errand([offer.server], {"prompt": [0]}, question, set())
                return bool(_params_in(reply).get("standing"))
        return False

    def _abandon(self) -> None:
        if (task := self._prefilling) is not None:
            self._prefilling = None
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log it
        if self._unclaimed is not None:
            self._fleet.in_background(self._release(self._unclaimed))
            self._unclaimed = None

    async def _release(self, params: dict[str, Any]) -> None:
        """Frees an offer whose request may never have reached a decode server's scheduler.

        vLLM tells its connector of a request that it turns down, as it does a streamed beam search.
        """
        body = {"prompt": [0], "stream": True, "use_beam_search": True}
        failed = set(self._failed)
        for _ in self._fleet.decode:
            try:
                await self._errand(self._fleet.decode, body, params | {"release": True}, failed)
                return
            except Failure as answer:
                if answer.is_final:
                    return

    def _ask_decode_servers(self) -> None:
        now = time.monotonic()
        for server in self._fleet.decode:
            if not server.takes_first_token and server.next_question <= now:
                server.next_question = now + _ASK_AGAIN_S
                self._fleet.in_background(self._ask(server))

    async def _ask(self, server: Server) -> None:
        try:
            reply = await self._errand([server], {"prompt": [0]}, {"describe": True}, set())
        except Failure:
            # This client's key may be wrong.
            server.next_question = time.monotonic() + 1
            return
        takes = bool(_params_in(reply).get("takes_first_token"))
        if not takes and server.takes_first_token is None:
            _log.info("First tokens come sooner if %s has --enable-trace-replay", server.url)
        server.takes_first_token = takes

    async def _errand(
        self,
        servers: list[Server],
        body: dict[str, Any],
        params: dict[str, Any],
        failed: set[Server],
    ) -> bytes:
        data = json.dumps(body | {"max_tokens": 1, "kv_transfer_params": params}).encode()
        call = self._fleet.call(servers, failed, "/v1/completions", self._request.headers, data)
        async with call as (_, reply):
            return bytes(await reply.read())


def _params_in(reply: bytes) -> dict[str, Any]:
    try:
        params = json.loads(reply).get("kv_transfer_params")
    except (ValueError, AttributeError):
        raise Failure(502, error_body(502, "a server's reply is no JSON object")) from None
    return params if isinstance(params, dict) else {}
