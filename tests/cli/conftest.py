from tests.offline.conftest import refused, run, saved

__all__ = ["refused", "run", "saved"]
