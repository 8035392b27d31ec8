"""The GPU's cases that are small enough, on the machine code."""

import pytest

from tests.helpers.cases.every_device import *  # noqa: F403
from tests.helpers.cases.long_sums import test_long_sums_keep_their_precision  # noqa: F401
from tests.helpers.cases.ranges import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("emulator")
