import contextlib
import os

import pytest
from lab import Lab


@pytest.fixture
def lab():
    assert os.path.exists("/run/guest/job"), "these change the network: use scripts/test rdma"
    with contextlib.closing(Lab()) as made:
        yield made
