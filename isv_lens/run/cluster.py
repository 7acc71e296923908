"""Reaching a Ray cluster or starting a private one, and dividing it among workers."""

import logging
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

from isv_lens.core.errors import InputError, first_line, require_extra

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@dataclass(frozen=True)
class Cluster:
    ray: Any
    asked: int | None
    gpus_allowed: bool

    @cached_property
    def on_gpu(self) -> bool:
        return self.gpus_allowed and bool(self._sizes("GPU"))

    @property
    def device(self) -> str:
        """A worker sees only its own GPUs."""
        return "auto" if self.on_gpu else "cpu"

    @property
    def n_workers(self) -> int:
        return self.asked or (int(sum(self._sizes("GPU"))) if self.on_gpu else len(self._sizes("CPU")))

    def share(self, resource: str) -> float:
        return largest_share(self._sizes(resource) or [0], self.n_workers)

    def node_ids(self) -> set[str]:
        return {node["NodeID"] for node in self.ray.nodes() if node["Alive"]}

    def __str__(self) -> str:
        resource = "GPU" if self.on_gpu else "CPU"
        return f"{self.n_workers} with {self.share(resource):g} {resource} each, on {len(self.node_ids())} node(s)"

    def _sizes(self, resource: str) -> list[float]:
        return [size for node in self.ray.nodes() if node["Alive"] and (size := node["Resources"].get(resource))]


def largest_share(sizes: list[float], n: int) -> float:
    """The most that each of `n` workers can have, where no worker spans two nodes. Ray takes no 1.5 of a GPU."""
    share = sorted((size / k for size in sizes for k in range(1, n + 1)), reverse=True)[n - 1]
    return math.floor(share) or math.floor(share * 1000) / 1000


@contextmanager
def connect(n: int | None, address: str | None, gpus_allowed: bool = True) -> Iterator[Cluster]:
    """A connection that the user has made already is used, and left open."""
    if n is not None and n < 1:
        raise InputError(f"The number of workers must be at least 1; got {n}.")
    with patch.dict(os.environ, {} if address else private_environment()):
        ray = require_extra("ray", "ray")
        ours = not ray.is_initialized()
        try:
            if ours and address:
                _join(ray, address)
            elif ours:
                with nothing_beyond_loopback():
                    # On a TPU host, Ray would ask the cloud's metadata service about the chips.
                    local = {"_node_ip_address": "127.0.0.1", "include_dashboard": False, "resources": {"TPU": 0}}
                    ray.init("local", **local, **_QUIET)
            cluster = Cluster(ray, n, gpus_allowed)
            if not cluster.n_workers or not cluster.share("GPU" if cluster.on_gpu else "CPU"):
                raise InputError("The Ray cluster has no node with a CPU or a GPU to give.")
            yield cluster
        finally:
            if ours:
                ray.shutdown()


def _join(ray: Any, address: str) -> None:
    if address == "local":  # Ray's word for a new cluster, with its own defaults
        raise InputError("For workers on this machine, give their number and no address.")
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {first_line(error)}") from error


def private_environment() -> dict[str, str]:
    """The first keeps Ray from swapping loopback for a public address. The token keeps other local users out."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # at Ray's own 15, any other busy process starves the workers
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }


_TOKEN = secrets.token_hex(32)  # one for the process, since Ray reads it once


@contextmanager
def nothing_beyond_loopback() -> Iterator[None]:
    """Even with no dashboard and no usage reports, Ray's API server asks three clouds' metadata addresses.

    No option turns that off, and we need nothing else from that process, so it is not started. If a later Ray
    renames either of these, `patch` raises and nothing starts.
    """
    with (
        patch("ray._private.node.Node.start_api_server", lambda node, **_: setattr(node, "_webui_url", None)),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
    ):
        yield
