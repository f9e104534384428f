"""The proxy's HTTP server."""

import json
from collections.abc import AsyncIterator

from aiohttp import web

from kvferry.proxy._exchange import Exchange
from kvferry.proxy._fleet import Failure, Fleet, error_body
from kvferry.proxy._request import Request, passed_headers
from kvferry.proxy._sglang import SglangExchange


def serve(
    prefill: list[str],
    decode: list[str],
    prefill_engine: str,
    decode_engine: str,
    host: str,
    port: int,
    max_body_bytes: int,
    in_turn: bool,
) -> None:
    """Returns at SIGINT or SIGTERM."""
    fleet = Fleet(prefill, decode)

    async def connections(_app: web.Application) -> AsyncIterator[None]:
        async with fleet.connected():
            yield

    async def complete(client: web.Request) -> web.StreamResponse:
        try:
            body = json.loads(await client.read())
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"the body is longer than {max_body_bytes} bytes")
        except web.RequestPayloadError:
            # Or aiohttp would read on after the reply, and log the same error as one of ours.
            client.content.feed_eof()
            reply = _error(400, "the body is not in its Content-Encoding or Transfer-Encoding")
            reply.force_close()
            return reply
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            return _error(400, "the body must be a JSON object")
        request = Request(client.path, client.headers, body)
        if prefill_engine == decode_engine == "vllm":
            return await Exchange(fleet, request, client, in_turn).run()
        return await SglangExchange(fleet, request, client, prefill_engine, decode_engine).run()

    async def ask_decode(client: web.Request) -> web.Response:
        headers = passed_headers(client.headers)
        try:
            async with fleet.call(fleet.decode, set(), client.path, headers, None) as (_, reply):
                return web.Response(body=await reply.read(), content_type=reply.content_type)
        except Failure as failure:
            return failure.as_response()

    app = web.Application(client_max_size=max_body_bytes)
    app.cleanup_ctx.append(connections)
    for path in ("/v1/completions", "/v1/chat/completions"):
        app.router.add_post(path, complete)
    for path in ("/health", "/v1/models"):
        app.router.add_get(path, ask_decode)
    # A client that hangs up cancels its handler, which hangs up on the servers in turn.
    web.run_app(app, host=host, port=port, handler_cancellation=True, access_log=None)


def _error(status: int, message: str) -> web.Response:
    return Failure(status, error_body(status, message)).as_response()
