"""The interpreter's cases, on the GPU."""

from tests.helpers.cases.every_device import *  # noqa: F403
