"""Testing hypotheses on held-out pairs.

If the two sides answer alike, swapping a pair's answers changes nothing, while it flips the helper's verdict. So each
verdict is a fair coin, however biased the helper is, and the sign test is exact.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import binom, false_discovery_control

from isv_lens.analyses.behaviours.hypotheses import Hypothesis


def sign_tests(
    hypotheses: Sequence[Hypothesis], agrees: Float[np.ndarray, "hypothesis pair"], fdr: float
) -> pd.DataFrame:
    """`agrees` is 1 where the verdict names the predicted side, -1 the opposite one, 0 neither, and NaN if missing."""
    right, wrong, judged = (agrees > 0).sum(1), (agrees < 0).sum(1), np.isfinite(agrees).sum(1)
    p_value = binom.sf(right - 1, right + wrong, 0.5)
    # Benjamini and Yekutieli's rule holds under any dependence, and these tests share their pairs.
    q_value = false_discovery_control(p_value, method="by") if len(hypotheses) else p_value
    table = pd.DataFrame({name: [getattr(h, field) for h in hypotheses] for name, field in _COLUMNS.items()}, dtype=str)
    with np.errstate(invalid="ignore"):
        shares = {"frequency": (right + wrong) / judged, "accuracy": right / (right + wrong)}
    counts = {"n_right": right, "n_wrong": wrong, "n_judged": judged, "n_missing": agrees.shape[1] - judged}
    return table.assign(**shares, p_value=p_value, accepted=q_value <= fdr, q_value=np.atleast_1d(q_value), **counts)


_COLUMNS = {"hypothesis": "text", "side": "side"}
