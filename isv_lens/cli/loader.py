"""A command's model, and the workers that run it."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

import transformers

from isv_lens.cli.options import ModelOptions, WorkerOptions
from isv_lens.cli.output import say
from isv_lens.core.cache import HERE, Workers
from isv_lens.core.errors import InputError
from isv_lens.models.adapter import Model
from isv_lens.models.loading import load_planned
from isv_lens.models.planning import Plan, plan_model
from isv_lens.run.cluster import Cluster, connect
from isv_lens.run.ray_workers import started


def plan_from(options: ModelOptions) -> Plan:
    plan = plan_model(options.model, options.device, options.dtype, options.revision, options.quantize)
    say(f"Model: {plan}" + (f", with the adapter {options.adapter}" if options.adapter else ""))
    return plan


def load_from(options: ModelOptions, plan: Plan) -> Model:
    transformers.utils.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"delay": 5}))
    return load_planned(plan, options.adapter)


@dataclass(frozen=True)
class Loader:
    """One model, planned and loaded on first use. Jobs that share a loader share the weights and the workers."""

    options: ModelOptions
    spread: WorkerOptions = field(default_factory=WorkerOptions)
    _running: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def plan(self) -> Plan:
        if self.cluster is None:
            return plan_from(self.options)
        # This process runs no pass, so its copy leaves the GPUs to the workers.
        dtype = self.options.dtype or ("bfloat16" if self.cluster.on_gpu else None)
        return plan_from(replace(self.options, device="cpu", dtype=dtype))

    @property
    def device(self) -> str:
        """Where the passes run."""
        return self.plan.device if self.cluster is None else "cuda" if self.cluster.on_gpu else "cpu"

    @cached_property
    def model(self) -> Model:
        return load_from(self.options, self.plan)

    @cached_property
    def workers(self) -> Workers:
        return HERE if self.cluster is None else self._running.enter_context(started(self.cluster, self.model))

    def close(self) -> None:
        self._running.close()

    @cached_property
    def cluster(self) -> Cluster | None:
        n, address, device = self.spread.workers, self.spread.ray_address, self.options.device
        if n is None and address is None:
            return None
        if device not in (None, "auto", "cpu", "cuda"):
            raise InputError("Ray deals out the devices: give --device cpu or cuda, and set CUDA_VISIBLE_DEVICES.")
        cluster = self._running.enter_context(connect(n, address, gpus_allowed=device != "cpu"))
        if device == "cuda" and not cluster.on_gpu:
            raise InputError("--device is cuda, but Ray has no GPU.")
        say(f"Workers: {cluster}")
        return cluster
