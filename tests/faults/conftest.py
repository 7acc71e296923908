from tests.cli.conftest import on_known, run

__all__ = ["on_known", "run"]
