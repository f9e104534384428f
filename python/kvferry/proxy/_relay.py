"""The client's end of a request, whatever the servers behind it."""

import abc
import contextlib

import aiohttp
from aiohttp import web

from kvferry.proxy._events import Event
from kvferry.proxy._fleet import Failure, Fleet, Server
from kvferry.proxy._request import Request

ATTEMPTS = 3


class _HungUp(Exception):
    """The client has gone. aiohttp's own error for that would pass for a server's fault."""


class Relay(abc.ABC):
    def __init__(self, fleet: Fleet, request: Request, client: web.Request) -> None:
        self._fleet = fleet
        self._request = request
        self._client = client
        self._failed: set[Server] = set()
        self._response: web.StreamResponse | None = None
        self._decoding = False
        """The client has had a part of a decode server's reply, which no other could continue."""

    async def run(self) -> web.StreamResponse:
        try:
            with contextlib.suppress(_HungUp):
                try:
                    await self._try_servers()
                except Failure as failure:
                    if self._response is None:
                        return failure.as_response()
                    await self._write(Event.of(failure.as_line()).raw + Event.of(b"[DONE]").raw)
            assert self._response is not None
            return self._response
        finally:
            self._abandon()

    @abc.abstractmethod
    async def _try_servers(self) -> None:
        """Makes the response, or raises Failure."""

    @abc.abstractmethod
    def _abandon(self) -> None:
        """Frees what an attempt has left on the servers."""

    async def _write(self, events: bytes) -> None:
        try:
            if self._response is None:
                self._response = web.StreamResponse()
                self._response.content_type = "text/event-stream"
                await self._response.prepare(self._client)
            if events:
                await self._response.write(events)
        except (ConnectionError, aiohttp.ClientError):
            raise _HungUp from None
