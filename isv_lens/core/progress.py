"""Progress lines and bars, on stderr or in the notebook. Work that ends within two seconds shows none."""

import sys

from tqdm.auto import tqdm


def say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


class Bar(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        """Shares can add up to a little over the total, at which tqdm would warn."""
        return None if self.disable else super().update(min(n or 0, self.total - self.n))

    def advance(self, n: float, earlier: bool) -> None:
        """What an `earlier` run did takes no time now, so it must not count towards the rate."""
        if earlier and not self.disable:
            self.initial += min(n, self.total - self.n)
        self.update(n)


def progress_bar(description: str, total: float, show: bool) -> Bar:
    """`total` is in units of cost, so that the time left is right when items differ in size."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
    return Bar(
        desc=description,
        total=total,
        disable=not show,
        delay=2,
        mininterval=1,
        smoothing=0,
        bar_format=layout,
    )
