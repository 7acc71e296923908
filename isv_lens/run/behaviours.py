"""`behaviours` as one call."""

from typing import Any

from isv_lens.analyses.behaviours.config import FindBehaviours
from isv_lens.analyses.behaviours.result import Behaviours
from isv_lens.core.config import takes
from isv_lens.run.run import Run


@takes(FindBehaviours)
def behaviours(model: Any = None, other: Any = None, **options: Any) -> Behaviours:
    """Say in words how two models' answers differ. It also takes the options of `Run`, such as `seed` and `out`.

    Args:
        model: a name, a folder or a model in memory; a name at `model_url`; or a file or table of answers.
        other: the same. By default it is `model`, with no `bundle` or `system` prompt.
    """
    config = FindBehaviours.take(options := options | {"other": other})
    return Run(model, **options).analyse(config)
