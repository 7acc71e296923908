"""Which tokens are patched. Prompts are aligned at their ends, and a token without a counterpart is refused."""

from collections.abc import Sequence

from isv_lens.core.errors import DataError
from isv_lens.data.reading import naming
from isv_lens.engine.contrasts import Contrast, Span, n_common


def align(positions: Sequence[str], contrasts: Sequence[Contrast]) -> dict[str, list[Span]]:
    """For each position, its span in every contrast. The last token is always named `last`."""
    named = [own for position in positions for own in (_each(contrasts) if position == "each" else [position])]
    found: dict[str, list[Span]] = {"last" if position == "-1" else position: [] for position in named}
    for number, contrast in enumerate(contrasts, 1):
        with naming(f"Pair {number}"):
            for position, spans in found.items():
                spans.append(_span(position, contrast))
    return found


def _each(contrasts: Sequence[Contrast]) -> list[str]:
    """Every position that means the same in all the prompts, from the first change on."""
    prompts = [prompt for one in contrasts for prompt in (one.clean, one.corrupted)]
    if len(set(map(len, prompts))) == 1:
        n = len(prompts[0]) - min(one.first_change for one in contrasts)
    else:
        n = min(n_common(*(prompt[::-1] for prompt in prompts)), *(one.ending for one in contrasts))
    if not n:
        raise DataError(
            "The prompts differ in length and have no common ending, so a position does not mean the same in all. "
            "Use one template whose slots take equally many tokens, or the positions changed and last."
        )
    return [str(index) for index in range(-n, 0)]


def _span(position: str, contrast: Contrast) -> Span:
    length, ending = len(contrast.corrupted), contrast.ending
    match position:
        case "last":  # whatever the token is, the answer is predicted there
            return Span(-1)
        case "ending":
            if not ending:
                raise DataError("the last token is itself changed, so there is no ending. Use the position last")
            span = Span(-ending, onward=True)
        case "all":
            span = Span(-length, onward=True)
        case "changed":
            span = Span(-ending - 1)
        case _:
            span = Span(int(position))
    if contrast.shift and (position == "all" or span.start < -ending):
        raise DataError(
            f"the clean prompt has {len(contrast.clean)} tokens and the corrupted one {length}, so only the last "
            f"{max(ending, 1)} can be aligned. Use the position ending or last, or prompts of one length"
        )
    if span.start < -length:
        raise DataError(f"it has only {length} tokens, and so no position {position}")
    return span
