"""How results and bundles show in a notebook."""

import html

import pandas as pd

_MOST_ROWS = 12


def card(summary: str, frame: pd.DataFrame | None = None) -> str:
    """A line of text over the first rows of a table. Both are escaped, and kept from a notebook's TeX."""
    parts = [f"<p><b>{html.escape(summary)}</b></p>"]
    if frame is not None and len(frame):
        parts.append(frame.head(_MOST_ROWS).to_html(index=False, border=0, na_rep="-", float_format="{:.3g}".format))
        if len(frame) > _MOST_ROWS:
            parts.append(f"<p>The first {_MOST_ROWS} of {len(frame)} rows.</p>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
