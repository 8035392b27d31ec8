import pytest

from tests.helpers.models.configs import checkpoint


@pytest.fixture
def plan(cli, tmp_path):
    return lambda model, options, **how: cli("plan", checkpoint(model, tmp_path), *options.split(), **how)
