"""Where the cache of each chat's last turn stands."""

import collections
import time
from typing import Any

_MOST_SESSIONS = 1 << 16
# The next turn has to reach its prefill server before the offer ends.
_MARGIN_S = 1.0


class Sessions:
    """Belongs to the event loop."""

    def __init__(self) -> None:
        self._histories: collections.OrderedDict[bytes, tuple[Any, float]]
        self._histories = collections.OrderedDict()

    def note(self, session: bytes, params: dict[str, Any]) -> None:
        """`params` are those of a decode server's reply."""
        if history := params.get("history"):
            self._histories[session] = history, time.monotonic() + history["seconds"] - _MARGIN_S
            self._histories.move_to_end(session)
            if len(self._histories) > _MOST_SESSIONS:
                self._histories.popitem(last=False)

    def for_prefill(self, session: bytes | None) -> dict[str, Any]:
        history, until = self._histories.get(session or b"", (None, 0.0))
        return {"history": history} if time.monotonic() < until else {}
