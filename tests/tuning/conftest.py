from tests.helpers.aiter_tables import aiter_with  # noqa: F401
