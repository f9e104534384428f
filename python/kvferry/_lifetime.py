"""Stops an engine before the memory that it may touch is freed."""

import os
import weakref

from kvferry import _log, _native

_Closable = _native.Node | _native.Coordinator


class Lifetime:
    """Closes `native` when the last reference to this object goes, or at exit, and holds `memory`
    until then.

    Tensors are held here and not in C++, so the garbage collector sees every cycle through them and
    no engine thread needs the GIL. In a cycle, the closing comes before any `__del__`.
    """

    def __init__(self, native: _Closable, memory: object = None) -> None:
        self._native, self._memory = native, memory
        self.close = _Closer(native)
        self._close_once = weakref.finalize(self, self.close)

    def __del__(self) -> None:
        self._close_once()
        # A frozen receiver may yet read a GPU pool that it has mapped, and nobody is left to ask.
        if getattr(self._native, "still_lends_pools", False):
            _native.abandon(self._memory)


class _Closer:
    def __init__(self, native: _Closable) -> None:
        self._native = native
        self._pid = os.getpid()

    def __call__(self) -> None:
        if os.getpid() == self._pid:
            self._native.close()
            _log.flush()
        else:
            # A forked child has the object but not its threads, and would wait for them for ever.
            _native.abandon(self._native)
