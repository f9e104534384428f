"""Notices a prefill server that has died with the coordinator that it hosts."""

import math
import secrets
import time
from collections.abc import Iterable
from typing import Any

import kvferry as kf

PROBE_PREFIX = "kvferry-probe-"


def cause(coordinator: object) -> str:
    return (
        f"the coordinator is gone from {coordinator}, as when the prefill server that hosts it has "
        "died"
    )


class CoordinatorWatch:
    """Such a server leaves nobody to tell a reservation that it had yet to meet.

    A probe is a reservation that wants nothing, of an id that nobody has. It ends by saying whether
    the coordinator was there. Belongs to one thread.
    """

    def __init__(
        self, receiver: "kf.Receiver | kf.Node", groups: Iterable[str], probe_s: float
    ) -> None:
        """`probe_s` must be longer than a node pauses between two dials, which is under 0.5 s."""
        self._receiver = receiver
        self._groups = list(groups)
        self._probe_s = probe_s
        self._probe: kf.Incoming | None = None
        self._probe_ends = self._known_at = -math.inf
        self._was_there = True

    def finding_since(self, started: float) -> bool | None:
        """Whether the coordinator was there at a time after that `time.monotonic()`, if known.

        Call it often for a pending reservation. It probes once that has waited for a while.
        """
        now = time.monotonic()
        if self._probe is None:
            if now - started > self._probe_s / 5:
                nothing: dict[str, Any] = {group: [-1] for group in self._groups}
                name = PROBE_PREFIX + secrets.token_hex(16)
                self._probe = self._receiver.receive(name, nothing, timeout=self._probe_s)
                self._probe_ends = now + self._probe_s
        elif (error := self._probe.error) is not None:
            # It may have ended long ago, unseen while there was no reservation.
            self._probe, self._known_at = None, self._probe_ends
            self._was_there = error.code is not kf.ErrorCode.UNREACHABLE
        return self._was_there if started <= self._known_at else None
