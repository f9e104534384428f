"""The servers behind the proxy: which to call, and how a call fails."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Any

import aiohttp
from aiohttp import web

from kvferry.proxy._sessions import Sessions

_log = logging.getLogger("kvferry.proxy")

_CONNECT_S = 3.0
_SHUNNED_S = 5.0
# Less than the 5 s after which vLLM or SGLang closes an idle connection.
_KEEP_ALIVE_S = 4.0


class Failure(Exception):
    """A server's error as it came, or the proxy's own."""

    def __init__(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        super().__init__(f"{status} {body[:300].decode(errors='replace')}")
        self.status, self.body, self.content_type = status, body, content_type

    @property
    def is_final(self) -> bool:
        """Whether the fault is the request's, so that another server would say the same."""
        return self.status < 500 and self.status != 429

    def as_line(self) -> bytes:
        """For an event, which holds one line of JSON."""
        try:
            return json.dumps(json.loads(self.body)).encode()
        except (ValueError, RecursionError):
            return error_body(self.status, self.body.decode(errors="replace"))

    def as_response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, content_type=self.content_type)


def error_body(status: int, message: str) -> bytes:
    error = {"message": message, "type": "ProxyError", "param": None, "code": status}
    return json.dumps({"error": error}).encode()


@dataclasses.dataclass(eq=False)
class Server:
    url: str
    load: int = 0
    last_call: float = 0.0
    shunned_until: float = 0.0
    takes_first_token: bool | None = None
    """Whether it can be told which token to begin with. None until it has said."""
    next_question: float = 0.0

    def forget(self) -> None:
        """It may have been started anew, with other options."""
        self.takes_first_token, self.next_question = None, 0.0


class Fleet:
    """Belongs to the event loop."""

    def __init__(self, prefill_urls: list[str], decode_urls: list[str]) -> None:
        self.prefill = [Server(url) for url in prefill_urls]
        self.decode = [Server(url) for url in decode_urls]
        self.sessions = Sessions()
        self._errands: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as self._session:
            yield

    @contextlib.asynccontextmanager
    async def call(
        self,
        servers: list[Server],
        failed: set[Server],
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        load: int = 1,
    ) -> AsyncIterator[tuple[Server, aiohttp.ClientResponse]]:
        """Calls the least loaded of the servers that can be reached. Leaving hangs up.

        Args:
            failed: Those that have failed this request, which come last. Gains this one if it does.

        Raises:
            Failure: The reply is no success, or breaks off.
        """
        untried = list(servers)
        while True:
            now = time.monotonic()
            server = min(
                untried, key=lambda s: (s.shunned_until > now, s in failed, s.load, s.last_call)
            )
            untried.remove(server)
            server.last_call = now
            server.load += load
            try:
                async with self._session.request(
                    "GET" if body is None else "POST",
                    server.url + path,
                    data=body,
                    headers=headers,
                    allow_redirects=False,
                ) as reply:
                    untried.clear()
                    if reply.status != 200:
                        raise Failure(reply.status, await reply.read(), reply.content_type)
                    yield server, reply
                    return
            except Failure:
                failed.add(server)
                raise
            except (aiohttp.ClientError, asyncio.TimeoutError) as error:
                _log.warning("%s did not answer: %r", server.url, error)
                failed.add(server)
                server.shunned_until = time.monotonic() + _SHUNNED_S
                server.forget()
                # Any other error leaves open whether the server has the request.
                unheard = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
                if not (untried and isinstance(error, unheard)):
                    raise Failure(502, error_body(502, "a server did not answer")) from error
            finally:
                server.load -= load

    def in_background(self, errand: Coroutine[Any, Any, None]) -> None:
        """Runs what must outlast a client's connection."""
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)
