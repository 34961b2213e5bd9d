from tests.cli.conftest import helix

__all__ = ["helix"]
