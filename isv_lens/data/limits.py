"""The sizes past which input is refused. All are far above real use."""

from isv_lens.core.errors import DataError

MAX_BYTES = 500_000_000
MAX_ROWS = 1_000_000
# Below the csv module's own limit on a cell, which can only be changed for the whole process.
MAX_CHARACTERS = 100_000
# A source with more unreadable rows than this has probably been misunderstood as a whole.
MAX_SHARE_LEFT_OUT = 0.2


class LimitError(DataError):
    """Input past a limit. It stops the load, where another fault in a row only leaves that row out."""


def check_limit(size: int, limit: int, what: str, unit: str) -> None:
    if size > limit:
        raise LimitError(f"{what} is over the limit of {limit:,} {unit}")
