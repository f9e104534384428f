"""An OpenAI-compatible front for vLLM servers that prefill and servers that decode.

    python examples/vllm_proxy.py --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200

It takes the servers of each kind in turn. docs/vllm.md shows how to start them.
"""

import argparse
import itertools
import uuid
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

# The rest of a request decides the prompt, and must reach both servers alike.
_ONLY_FOR_DECODE = {"max_completion_tokens", "min_tokens", "n", "stream", "stream_options"}


class Proxy:
    def __init__(self, prefill_urls: list[str], decode_urls: list[str]) -> None:
        self._prefill_urls = itertools.cycle(prefill_urls)
        self._decode_urls = itertools.cycle(decode_urls)

    async def keep_session(self, _app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=10)
        ) as self._session:
            yield

    async def complete(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return _error(400, "the body must be a JSON object")
        headers = {"X-Request-Id": request.headers.get("X-Request-Id") or uuid.uuid4().hex}
        if "Authorization" in request.headers:
            headers["Authorization"] = request.headers["Authorization"]

        def post(server: str, json: dict[str, Any]) -> Any:
            return self._session.post(server.rstrip("/") + request.path, json=json, headers=headers)

        prefill_body = {key: value for key, value in body.items() if key not in _ONLY_FOR_DECODE}
        prefill_body |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        body["kv_transfer_params"] = None
        try:
            # A reply names one offer. Those of any other prompts would hold their blocks in vain.
            if _count_prompts(body) <= 1:
                async with post(next(self._prefill_urls), prefill_body) as prefilled:
                    if prefilled.status != 200:
                        return await _relay(prefilled, request)
                    body["kv_transfer_params"] = (await prefilled.json()).get("kv_transfer_params")
            async with post(next(self._decode_urls), body) as decoded:
                return await _relay(decoded, request)
        except aiohttp.ClientError as error:
            if request.writer.output_size:
                raise  # the reply has begun, so only a broken connection can tell the client
            return _error(502, f"a vLLM server did not answer: {error}")


def _count_prompts(body: dict[str, Any]) -> int:
    def count(field: object) -> int:
        # A list of numbers is the tokens of one prompt.
        if isinstance(field, list) and field and not isinstance(field[0], int):
            return len(field)
        return int(bool(field))

    return count(body.get("prompt")) + count(body.get("prompt_embeds"))


async def _relay(reply: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status)
    response.content_type = reply.content_type
    await response.prepare(request)
    async for chunk in reply.content.iter_any():
        await response.write(chunk)
    return response


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prefill", nargs="+", required=True, metavar="URL")
    parser.add_argument("--decode", nargs="+", required=True, metavar="URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    proxy = Proxy(arguments.prefill, arguments.decode)
    app = web.Application(client_max_size=64 << 20)
    app.cleanup_ctx.append(proxy.keep_session)
    for path in ("/v1/completions", "/v1/chat/completions"):
        app.router.add_post(path, proxy.complete)
    # A client that hangs up aborts its request on the servers, which frees its blocks on both.
    web.run_app(app, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
