import logging
import os

import pytest

from servers import free_port

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", OMP_NUM_THREADS="1")


@pytest.fixture(scope="session")
def model_config(tmp_path_factory):
    from engine import new_model_config
    from toy_model import write_checkpoint

    return new_model_config(write_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def start(model_config, monkeypatch):
    """Starts engines that share a `kv_port`. None may leak a block or report an id twice."""
    from engine import Engine, Shape, new_config, run

    monkeypatch.setattr("vllm.lora.lora_model.PIN_MEMORY", False)
    port, engines = free_port(), []

    def start(role, extra=None, model_config=model_config, **shape):
        config = new_config(model_config, Shape(**shape), role, port, extra or {})
        engines.append(Engine(config, Shape(**shape)))
        return engines[-1]

    yield start
    try:
        run(*engines, until=lambda: all(engine.idle for engine in engines), seconds=10)
        for engine in engines:
            assert set(engine.reports.values()) <= {1}
    finally:
        for engine in reversed(engines):
            engine.close()


@pytest.fixture
def log(caplog):
    """vLLM's loggers do not propagate to pytest's."""
    logger = logging.getLogger("vllm.kvferry")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
