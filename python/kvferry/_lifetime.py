"""Stops an engine before the memory that it may touch is freed."""

import os
import weakref

from kvferry import _native

_Closable = _native.Sender | _native.Receiver | _native.Coordinator


class Lifetime:
    """Closes `native` when the last reference to this object goes, or at exit, and holds `memory`
    until then.

    Tensors are held here and not in C++, so the garbage collector sees every cycle through them and
    no engine thread needs the GIL. In a cycle, the closing comes before any `__del__`.
    """

    def __init__(self, native: _Closable, memory: object = None) -> None:
        self._memory = memory
        self.close = _Closer(native)
        weakref.finalize(self, self.close)


class _Closer:
    def __init__(self, native: _Closable) -> None:
        self._native = native
        self._pid = os.getpid()

    def __call__(self) -> None:
        if os.getpid() == self._pid:
            self._native.close()
        else:
            # A forked child has the object but not its threads, and would wait for them for ever.
            _native.abandon(self._native)
