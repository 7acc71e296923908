"""What `check` takes. It imports no torch, so that `--help` answers at once."""

from isv_lens.core.config import option
from isv_lens.run.options import LoadOptions


class CheckOptions(LoadOptions):
    random_weights: bool = option(
        False, "Download no weights. The configs of the paper's three models are built in.", flag="--random-weights"
    )
