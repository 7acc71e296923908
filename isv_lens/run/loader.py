"""A run's model, and the workers that run it."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from isv_lens.core.cache import HERE, Workers
from isv_lens.core.errors import InputError
from isv_lens.core.progress import say
from isv_lens.core.provenance import ModelInfo
from isv_lens.core.sites import Kind, Shape
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.loading import load_planned
from isv_lens.models.locations import absolute, locate
from isv_lens.models.planning import Plan, plan_model
from isv_lens.run.cluster import Cluster, connect
from isv_lens.run.options import DEFAULT_MODEL, ModelOptions, RunOptions
from isv_lens.run.ray_workers import started

_FOR_LOADING = ("device", "dtype", "revision", "adapter", "quantize")


@dataclass(frozen=True, eq=False)
class Loader:
    """One model, planned and loaded on first use. Runs that share a loader share the weights and the workers."""

    options: RunOptions
    _connection: ExitStack = field(default_factory=ExitStack)
    _workers: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        if not self.is_named and any(getattr(self.options, name) for name in _FOR_LOADING):
            raise InputError("A model in memory is taken as it is: options for loading apply to one given by name.")

    @classmethod
    def for_result(cls, options: ModelOptions, source: ModelInfo) -> "Loader":
        """With no model among `options`, the one that a stored result came from."""
        if options.model is not None:
            return cls(RunOptions.of(options))
        name, adapter = locate(source)
        stored = {"model": name, "adapter": adapter, "revision": source.revision, "quantize": source.quantize}
        return cls(RunOptions.of(options, **stored | options.changed(ModelOptions)))

    def beside(self, **model: Any) -> "Loader":
        """Another model, on the same device and cluster. One in memory stays as it is."""
        placed = {} if isinstance(model.get("model"), str | os.PathLike) else {"device": None, "dtype": None}
        other = Loader(RunOptions.of(self.options, **placed | model))
        vars(other)["cluster"] = self.cluster
        return other

    @property
    def source(self) -> Any:
        return DEFAULT_MODEL if self.options.model is None else self.options.model

    @property
    def is_named(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    @cached_property
    def plan(self) -> Plan:
        """Of a named model. Beside workers this process runs no pass, so its copy leaves the GPUs to them."""
        options, cluster = self.options, self.cluster
        device, dtype = options.device, options.dtype
        if cluster:
            device, dtype = "cpu", dtype or ("bfloat16" if cluster.on_gpu else None)
        plan = plan_model(self.source, device, dtype, options.revision, options.quantize)
        if options.progress:
            say(f"Model: {plan}" + (f", with the adapter {options.adapter}" if options.adapter else ""))
        return plan

    @property
    def plan_on_workers(self) -> Plan:
        """A worker has its own devices and working directory."""
        return (
            replace(self.plan, source=absolute(self.plan.source), device=self.cluster.device)
            if self.cluster
            else self.plan
        )

    @cached_property
    def model(self) -> Model:
        if not self.is_named:
            return ModelAdapter.of(self.source).model
        transformers.utils.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"delay": 5}))
        return load_planned(self.plan, self.options.adapter)

    @property
    def name(self) -> str:
        return self.plan.source if self.is_named else ModelAdapter(self.model).info.name

    @property
    def short_name(self) -> str:
        """For a run's folder."""
        names = self.source if self.is_named else self.name, self.options.adapter
        return "+".join(Path(name).resolve().name for name in names if name).lower()

    @property
    def precision(self) -> dict[str, Any]:
        """As `ModelInfo` has it, but known before the weights load."""
        if self.is_named:
            return {"dtype": str(self.plan.dtype).removeprefix("torch."), "quantize": self.plan.quantize}
        return ModelAdapter(self.model).info.model_dump(include={"dtype", "quantize"})

    def grid(self, kind: Kind) -> Shape:
        return (self.plan if self.is_named else ModelAdapter(self.model)).grid(kind)

    @property
    def device(self) -> str:
        """Where the passes run."""
        if self.cluster:
            return "cuda" if self.cluster.on_gpu else "cpu"
        return str((self.plan if self.is_named else ModelAdapter(self.model)).device)

    @property
    def on_cpu(self) -> bool:
        return self.device.startswith("cpu")

    @cached_property
    def workers(self) -> Workers:
        return self.start_workers(self.model)

    def start_workers(self, model: Model | None) -> Workers:
        """In the place of any earlier ones, which hold the whole cluster."""
        self._stop_workers()
        return HERE if self.cluster is None else self._workers.enter_context(started(self.cluster, model))

    @cached_property
    def cluster(self) -> Cluster | None:
        n, address, device = self.options.workers, self.options.ray_address, self.options.device
        if n is None and address is None:
            return None
        if device not in (None, "auto", "cpu", "cuda"):
            raise InputError("Ray deals out the devices: give --device cpu or cuda, and set CUDA_VISIBLE_DEVICES.")
        cluster = self._connection.enter_context(connect(n, address, gpus_allowed=device != "cpu"))
        if device == "cuda" and not cluster.on_gpu:
            raise InputError("--device is cuda, but Ray has no GPU.")
        if self.options.progress:
            say(f"Workers: {cluster}")
        return cluster

    def close(self) -> None:
        """Stop the workers. They start again when they are next needed."""
        self._stop_workers()
        self._connection.close()
        vars(self).pop("cluster", None)

    def _stop_workers(self) -> None:
        self._workers.close()
        vars(self).pop("workers", None)
