from tests.server.conftest import database_url, helix, sid, site

__all__ = ["database_url", "helix", "sid", "site"]
