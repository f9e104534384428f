import random

import pytest

import checkpoints


@pytest.fixture
def draw(request):
    """Seeded by the test's name, so that no test finds another's prompts in a prefix cache."""
    return random.Random(request.node.name)


@pytest.fixture
def prompt(draw):
    return lambda length: draw.choices(range(3, checkpoints.VOCABULARY), k=length)
