"""Hands the engine's log to `logging`, from a thread that sleeps until there is a line."""

import logging
import os
import signal
import threading

from kvferry import _native

# In the order of the engine's levels.
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
_logger = logging.getLogger("kvferry")


class _Relay:
    """One for each process, since a forked child has no thread and needs an inbox of its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.started = False


_relay = _Relay()
os.register_at_fork(after_in_child=lambda: _Relay.__init__(_relay))


def follow_logger() -> None:
    """Makes the engine log at the level that the logger has now, unless KVFERRY_LOG is set."""
    if os.environ.get("KVFERRY_LOG"):
        return
    if not _relay.started:
        with _relay.lock:
            if not _relay.started:
                inbox = _native.open_log()
                threading.Thread(
                    target=_serve, args=[inbox], name="kvferry log", daemon=True
                ).start()
                _relay.started = True
    level = _logger.getEffectiveLevel()
    _native.redirect_log(sum(lower < level for lower in _LEVELS[:-1]))


def flush() -> None:
    """Returns when the lines so far have been handled."""
    # The garbage collector may call this from within a handler that the thread is waiting for.
    if _relay.started and _relay.lock.acquire(timeout=1):
        try:
            _deliver()
        finally:
            _relay.lock.release()


def _serve(inbox: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
    while True:
        os.read(inbox, 8)  # unlike `eventfd_read`, it goes on after a handled signal
        with _relay.lock:
            _deliver()


def _deliver() -> None:
    lines, dropped = _native.take_log()
    for index, time_s, text in lines:
        if _logger.isEnabledFor(level := _LEVELS[index]):
            record = _logger.makeRecord(_logger.name, level, "engine", 0, text, (), None)
            record.relativeCreated -= (record.created - time_s) * 1000
            record.created, record.msecs = time_s, float(int(time_s % 1 * 1000))
            _logger.handle(record)
    if dropped:
        _logger.warning("%d lines of the log were dropped, because Python fell behind", dropped)
