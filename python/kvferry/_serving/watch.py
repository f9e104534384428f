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


def _new_name() -> str:
    return PROBE_PREFIX + secrets.token_hex(16)


class CoordinatorWatch:
    """Such a server leaves nobody to tell a reservation that it had yet to meet.

    A probe reserves nothing, under an id that it has just cancelled. A coordinator that is there
    answers at once with that cancel, which neither its status nor an alert counts as a failure.
    Belongs to one thread.
    """

    def __init__(
        self, receiver: "kf.Receiver | kf.Node", groups: Iterable[str], probe_s: float
    ) -> None:
        """`probe_s` must be longer than a node pauses between two dials, which is under 0.5 s."""
        self._receiver = receiver
        self._groups = list(groups)
        self._probe_s = probe_s
        self._name = _new_name()
        self._probe: kf.Incoming | None = None
        self._probed_at = self._known_at = -math.inf
        self._was_there = True

    def finding_since(self, started: float) -> bool | None:
        """Whether the coordinator was there at a time after that `time.monotonic()`, if known.

        Call it often for a pending reservation. It probes once that has waited for a while.
        """
        now = time.monotonic()
        if self._probe is None:
            if now - started > self._probe_s / 5 and now - self._probed_at > self._probe_s / 2:
                nothing: dict[str, Any] = {group: [-1] for group in self._groups}
                self._receiver.cancel(self._name)
                self._probe = self._receiver.receive(self._name, nothing, timeout=self._probe_s)
                self._probed_at = now
        elif (error := self._probe.error) is not None:
            # It may have ended long ago, unseen while there was no reservation.
            self._was_there = error.code is not kf.ErrorCode.UNREACHABLE
            if error.code is not kf.ErrorCode.CANCELLED:
                # The next coordinator is told of this failure, and could answer with it for ever.
                self._name = _new_name()
            self._probe = None
            self._known_at = self._probed_at + (0 if self._was_there else self._probe_s)
        return self._was_there if started <= self._known_at else None
