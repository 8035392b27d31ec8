"""The kernels' source, in the interpreter."""

from tests.helpers.cases.every_device import *  # noqa: F403
from tests.helpers.cases.ranges import *  # noqa: F403
