"""Progress lines and bars, on stderr or in the notebook. Work that ends within two seconds shows none."""

import sys

from tqdm.auto import tqdm


def say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def progress_bar(description: str, total: float, show: bool) -> tqdm:
    """`total` is in units of cost, so that the time left is right when items differ in size."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
    return tqdm(
        desc=description,
        total=total,
        disable=not show,
        delay=2,
        mininterval=1,
        smoothing=0,
        bar_format=layout,
    )
