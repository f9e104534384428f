"""The events of a streamed reply, and how one server's stream goes on from another's."""

import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from kvferry.proxy._fleet import Failure

_DATA, _END = b"data: ", b"\n\n"
_OF_THE_LAST = ("kv_transfer_params", "system_fingerprint")


class Event:
    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        try:
            data = json.loads(raw.removeprefix(_DATA))
        except ValueError:
            data = None
        self.data: dict[str, Any] = data if isinstance(data, dict) else {}
        self._choice: dict[str, Any] = (self.data.get("choices") or [{}])[0]
        self._delta: dict[str, Any] = self._choice.get("delta", self._choice)

    @classmethod
    def of(cls, data: bytes) -> "Event":
        return cls(_DATA + data + _END)

    @property
    def is_preamble(self) -> bool:
        """A comment, or the event that only names a chat's role."""
        if self.raw.startswith(b":"):
            return True
        said = {key for key, value in self._delta.items() if value}
        return said == {"role"} and not self._choice.get("finish_reason")

    @property
    def is_plain_text(self) -> bool:
        """It has text, no tool call, whose id each server draws anew, and is not the last."""
        ends = self._choice.get("finish_reason") is not None
        return bool(self._texts()) and not self._delta.get("tool_calls") and not ends

    def going_on(self) -> "Event":
        """The event of a prefill that its length has ended, as a longer stream would have it.

        An event that may not be that stays as it is: its token is for a part of the prompt, or is a
        part of a character.
        """
        whole = "sampled_token" in (self.data.get("kv_transfer_params") or {})
        broken = any(text.endswith("\ufffd") for text in self._texts().values())
        if self._choice.get("finish_reason") != "length" or broken or not whole:
            return self
        data = {key: value for key, value in self.data.items() if key not in _OF_THE_LAST}
        data["choices"] = [self._choice | {"finish_reason": None}]
        return Event.of(json.dumps(data).encode())

    def raise_if_error(self) -> None:
        if isinstance(error := self.data.get("error"), dict):
            status = error.get("code")
            status = status if type(status) is int and 400 <= status < 600 else 500
            raise Failure(status, self.raw.removeprefix(_DATA).strip())

    def after(self, sent: "Event") -> bytes | None:
        """What is left of this event for a client that has `sent`. None if it begins otherwise.

        A server that is behind puts several tokens in one event.
        """
        rest = Event(self.raw)
        for key, text in sent._texts().items():
            if not rest._texts().get(key, "").startswith(text):
                return None
            rest._delta[key] = rest._delta[key][len(text) :]
        for key, entries in sent._lists().items():
            ours = rest._lists().get(key, [])
            if _tokens(key, ours[: len(entries)]) != _tokens(key, entries):
                return None
            del ours[: len(entries)]
        if rest._choice.get("prompt_token_ids"):
            rest._choice["prompt_token_ids"] = None
        says_more = (
            rest._texts()
            or any(rest._lists().values())
            or rest._delta.get("tool_calls")
            or rest._choice.get("finish_reason")
        )
        return _DATA + json.dumps(rest.data).encode() + _END if says_more else b""

    def _texts(self) -> dict[str, str]:
        keys = ("text", "content", "reasoning", "reasoning_content")
        return {key: text for key in keys if (text := self._delta.get(key))}

    def _lists(self) -> dict[str, list[Any]]:
        """Those with an entry for each token."""
        fields = {
            "token_ids": self._choice.get("token_ids"),
            **(self._choice.get("logprobs") or {}),
        }
        return {key: value for key, value in fields.items() if isinstance(value, list)}


def _tokens(key: str, entries: list[Any]) -> object:
    """As much as the entries say about which tokens they are for."""
    if key == "content":
        return [entry["token"] for entry in entries]
    return entries if key in ("tokens", "token_ids") else len(entries)


class Stream:
    """Reads whole events, so that a reply that breaks off leaves the client none in part."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._content = reply.content
        self._unread = b""

    async def head(self) -> list[Event]:
        """The preamble and the event after it, which may be an error."""
        events = [await self.next()]
        while events[-1].is_preamble:
            events.append(await self.next())
        return events

    async def next(self) -> Event:
        while _END not in self._unread:
            if not await self._read():
                raise aiohttp.ClientPayloadError("the stream ended early")
        raw, end, self._unread = self._unread.partition(_END)
        return Event(raw + end)

    async def rest(self) -> AsyncIterator[bytes]:
        while True:
            whole, end, self._unread = self._unread.rpartition(_END)
            if end:
                yield whole + end
            if not await self._read():
                return

    async def _read(self) -> bool:
        more = await self._content.readany()
        self._unread += more
        return bool(more)
