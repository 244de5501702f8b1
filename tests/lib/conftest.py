from tests.support.postgres import database_url, postgres  # noqa: F401
