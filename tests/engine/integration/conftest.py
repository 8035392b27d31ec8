import pytest

from tests.helpers.rehearsal.configs import checkpoint


@pytest.fixture
def model(tmp_path):
    """The folder of one of the matrix's models, by name."""
    return lambda name: checkpoint(name, tmp_path)
