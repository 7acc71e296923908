"""Progress lines and bars, on stderr or in the notebook. Work that ends within two seconds shows none."""

import sys

from tqdm.auto import tqdm


def say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


class _Bar(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        """Shares can add up to a little over the total, at which tqdm would warn."""
        return None if self.disable else super().update(min(n or 0, self.total - self.n))


def progress_bar(description: str, total: float, show: bool) -> tqdm:
    """`total` is in units of cost, so that the time left is right when items differ in size."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
    return _Bar(
        desc=description,
        total=total,
        disable=not show,
        delay=2,
        mininterval=1,
        smoothing=0,
        bar_format=layout,
    )
