"""A decode rank's nodes: one for each coordinator that it has been sent to."""

import concurrent.futures
import weakref
from collections.abc import Callable
from typing import Any

import kvferry as kf
from kvferry._serving.watch import CoordinatorWatch

MOST_LINKS = 16
# So that the nodes after the first take 2 GiB in all.
_LATER_STAGING_BYTES = 128 << 20
_PROBE_S = 2.0


class Link:
    def __init__(self, node: "concurrent.futures.Future[kf.Receiver]", groups: list[str]) -> None:
        self.node = node
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._groups = groups
        self._watch: CoordinatorWatch | None = None

    @property
    def is_broken(self) -> bool:
        return self.node.done() and self.node.exception() is not None

    def once_up(self, call: Callable[[kf.Receiver], None]) -> None:
        self.node.add_done_callback(lambda node: None if node.exception() else call(node.result()))

    def has_lost_coordinator(self, waiting_since: float) -> bool:
        if self._watch is None:
            self._watch = CoordinatorWatch(self.node.result(), self._groups, _PROBE_S)
        return self._watch.finding_since(waiting_since) is False


class Links:
    """Belongs to the scheduler's thread. Nodes start and close on another, so decoding goes on."""

    def __init__(self, caches: dict[str, kf.KvCache], options: dict[str, Any]) -> None:
        """Makes the node of the coordinator in `options` now, so that a wrong option shows."""
        self._caches = caches
        self._options = options
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "kvferry-links")
        # In the order of their last use.
        self._links: dict[str, Link] = {}
        self._only_tried: str | None = None
        self.to(None, self).node.result()
        self._only_tried = next(iter(self._links))
        self._links[self._only_tried].users.clear()

    def to(self, coordinator: str | None, user: object) -> Link:
        """None is the coordinator of the options. The link stays while `user` is in its `users`."""
        address = coordinator or self._options["coordinator"]
        key = str(address)
        if (unused := self._only_tried) not in (None, key):
            self._close(unused)
        self._only_tried = None

        link = self._links.pop(key, None)
        if link is None or link.is_broken:
            link = self._open(address)
        self._links[key] = link
        link.users.add(user)
        return link

    def _open(self, coordinator: Any) -> Link:
        if len(self._links) == MOST_LINKS:
            idle = next((key for key, link in self._links.items() if not link.users), None)
            if idle is None:
                raise ValueError(
                    f"requests of {MOST_LINKS} other prefill servers are under way; give a fleet "
                    "of this size one coordinator"
                )
            self._close(idle)
        options: dict[str, Any] = {"staging_bytes": _LATER_STAGING_BYTES} if self._links else {}
        options |= self._options | {"coordinator": coordinator}
        return Link(self._thread.submit(kf.Receiver, self._caches, **options), list(self._caches))

    def _close(self, key: Any) -> None:
        self._thread.submit(self._links.pop(key).once_up, kf.Receiver.close)
