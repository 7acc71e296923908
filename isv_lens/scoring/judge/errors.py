"""What stops a judged run."""

from isv_lens.core.errors import IsvLensError


class JudgeError(IsvLensError):
    """A judge that cannot be reached, or that fails to grade too many answers."""


class CallLimitError(JudgeError):
    """The judge has made as many calls as it may. Its grades so far are in the cache."""
