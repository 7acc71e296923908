"""What stops the calls to an endpoint."""

from isv_lens.core.errors import IsvLensError


class EndpointError(IsvLensError):
    """An endpoint that cannot be reached, or that fails too many calls."""


class CallLimitError(EndpointError):
    """An endpoint has had as many calls as it may. Its replies so far are in the cache."""
