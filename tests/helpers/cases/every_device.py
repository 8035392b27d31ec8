"""The cases that run in the interpreter, on the emulator and on a GPU. Each suite gives `gpu` and `device`."""

from tests.helpers.cases.adaptive import *  # noqa: F403
from tests.helpers.cases.dies import *  # noqa: F403
from tests.helpers.cases.dispatched import *  # noqa: F403
from tests.helpers.cases.field_faults import *  # noqa: F403
from tests.helpers.cases.linear import *  # noqa: F403
from tests.helpers.cases.permute import *  # noqa: F403
from tests.helpers.cases.replay import *  # noqa: F403
from tests.helpers.cases.routing import *  # noqa: F403
from tests.helpers.cases.schedules import *  # noqa: F403
from tests.helpers.cases.unpack_exact import *  # noqa: F403
from tests.helpers.cases.wide_groups import *  # noqa: F403
from tests.helpers.cases.zero_points import *  # noqa: F403
