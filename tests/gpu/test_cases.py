"""The interpreter's cases, on the GPU."""

from tests.kernels.test_adaptive import *  # noqa: F403
from tests.kernels.test_dies import *  # noqa: F403
from tests.kernels.test_dispatched import *  # noqa: F403
from tests.kernels.test_field_faults import *  # noqa: F403
from tests.kernels.test_linear import *  # noqa: F403
from tests.kernels.test_permute import *  # noqa: F403
from tests.kernels.test_replay import *  # noqa: F403
from tests.kernels.test_routing import *  # noqa: F403
from tests.kernels.test_schedules import *  # noqa: F403
from tests.kernels.test_unpack_exact import *  # noqa: F403
from tests.kernels.test_wide_groups import *  # noqa: F403
