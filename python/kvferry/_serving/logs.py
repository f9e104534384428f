"""Keeps what is no fault in a server out of the engine's warnings."""

import functools
import logging

from kvferry._serving.watch import PROBE_PREFIX


@functools.cache
def quieten(connector_log: logging.Logger) -> None:
    def is_a_fault(record: logging.LogRecord) -> bool:
        # Servers start minutes apart, so one may well be ready before the coordinator's is.
        if (message := record.getMessage()).endswith("and keeps trying"):
            connector_log.info("%s", message)
            return False
        return PROBE_PREFIX not in message

    logging.getLogger("kvferry").addFilter(is_a_fault)
