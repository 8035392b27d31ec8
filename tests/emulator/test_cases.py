"""The GPU's cases that are small enough, on the machine code."""

import pytest

from tests.gpu.test_cases import *  # noqa: F403
from tests.gpu.test_real_shapes import test_long_sums_keep_their_precision  # noqa: F401
from tests.kernels.test_ranges import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("emulator")
