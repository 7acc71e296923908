"""Units of work on Ray: an actor for each worker, with its own copy of the model."""

import io
import itertools
import math
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch

from isv_lens.core.errors import InputError, IsvLensError, MismatchError, ModelError, first_line
from isv_lens.core.provenance import ModelInfo
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.devices import check_device
from isv_lens.models.loading import Origin, load_model, origin_of
from isv_lens.run.cluster import Cluster, connect

# Calls are retried without limit, since a lost node refuses many before Ray knows that it is gone.
_RESTARTS = 8  # of one worker; beyond that, the work itself is likely the cause
_PATIENCE = 5  # seconds
_KEPT_CONTEXTS = 2  # one for the sweep and one for the scorer; each may hold a layer's residual


@dataclass(frozen=True)
class _Recipe:
    """How a worker loads the driver's model."""

    origin: Origin
    info: ModelInfo

    def load(self, device: str) -> Model:
        options: dict[str, Any] = {name: getattr(self.origin, name) for name in ("revision", "adapter", "quantize")}
        model = load_model(self.origin.name, device=device, dtype=self.info.dtype, **options)
        if differences := self.info.differences(ModelAdapter(model).info):
            raise MismatchError(
                f"A worker loaded {self.origin.name}, which differs from this model in {differences[0]}."
            )
        return model


class _Worker:
    def __init__(self, recipe: _Recipe | None, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._recipe, self._device = recipe, device
        self._contexts: dict[int, Any] = {}

    @cached_property
    def _model(self) -> Model:
        """Not in `__init__`, where Ray would wrap a clear error in a traceback."""
        check_device(self._device)  # Ray also deals out GPUs that torch cannot use
        return self._recipe and self._recipe.load(self._device)

    def ready(self) -> bool:
        return self._model is not None

    def run(self, name: int, packed: bytes, work: Callable[[Any, Any], Any], index: int, unit: Any) -> Any:
        context = self._contexts.pop(name, None) or self._unpack(packed)
        self._contexts = dict([*self._contexts.items(), (name, context)][-_KEPT_CONTEXTS:])
        with warnings.catch_warnings(record=True) as caught:
            return index, work(context, unit), [one.message for one in caught]

    def _unpack(self, packed: bytes) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(packed))
        unpickler.persistent_load = {"model": self._model, "lm": ModelAdapter(self._model)}.get  # type: ignore[method-assign]
        return unpickler.load()


class RayWorkers:
    """Only units, their results and what they share cross the network. Weights never do."""

    def __init__(self, cluster: Cluster, model: Model | None) -> None:
        """Without a model, they serve work that loads its own."""
        self._cluster, self._ray, self._model = cluster, cluster.ray, model
        lm = None if model is None else ModelAdapter.of(model)
        if lm and origin_of(model).name is None:
            raise InputError("Workers load the model for themselves, so it must come from load_model with a name.")
        recipe = lm and _Recipe(origin_of(model), lm.info)
        self._key: str | None = lm.cache_key if lm else None
        threads = max(1, math.floor(cluster.share("CPU")))
        resources = (
            {"num_cpus": 0, "num_gpus": cluster.share("GPU")} if cluster.on_gpu else {"num_cpus": cluster.share("CPU")}
        )
        kind = self._ray.remote(max_restarts=_RESTARTS, max_task_retries=-1, **resources)(_Worker)
        self._actors = [kind.remote(recipe, cluster.device, threads) for _ in range(cluster.n_workers)]
        self._sent: WeakKeyDictionary[Any, tuple[int, Any]] = WeakKeyDictionary()
        self._names = itertools.count()

    def wait(self) -> None:
        """Until every worker has its model."""
        with self._errors():
            self._ray.get([actor.ready.remote() for actor in self._actors])

    def map(self, context: Any, work: Callable[[Any, Any], Any], units: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        if not self._actors:  # any call into Ray would now start a new one, with its own defaults
            raise InputError("These workers have stopped. Use them inside the `with ray_workers(...)` block.")
        if context not in self._sent:
            self._sent[context] = next(self._names), self._ray.put(self._pack(context))
        pool, todo = self._ray.util.ActorPool(self._answering()), dict(enumerate(units))

        def submit() -> set[str]:
            for item in todo.items():
                pool.submit(lambda actor, item: actor.run.remote(*self._sent[context], work, *item), item)
            return self._cluster.node_ids()

        nodes = submit()
        while todo:
            try:
                with self._errors():
                    index, result, messages = pool.get_next_unordered(_PATIENCE)
            except TimeoutError:
                # Ray restarts a dead worker and runs its unit again, but only once there is room for it.
                if pool.has_free() and nodes - self._cluster.node_ids():
                    nodes = submit()
                continue
            for message in messages:
                warnings.warn(message, stacklevel=2)
            if index in todo:
                del todo[index]
                yield index, result

    def close(self) -> None:
        while self._actors:
            self._ray.kill(self._actors.pop())

    def _answering(self) -> list[Any]:
        """The workers that are up, or the first to come back."""
        asked = {actor.ready.remote(): actor for actor in self._actors}
        answered = self._ray.wait(list(asked), num_returns=len(asked), timeout=_PATIENCE)[0]
        return [asked[answer] for answer in answered or self._ray.wait(list(asked))[0]]

    def _pack(self, context: Any) -> bytes:
        """With a blank where the model is, which each worker fills with its own."""

        def blank(_: Any, item: Any) -> str | None:
            if isinstance(item, ModelAdapter) and item.model is not self._model:
                raise MismatchError("These workers hold another model. Start them with the one that is passed here.")
            if isinstance(item, ModelAdapter) and item.cache_key != self._key:
                raise MismatchError("The model has been edited or hooked since these workers loaded their copies.")
            return (
                "model"
                if item is not None and item is self._model
                else "lm"
                if isinstance(item, ModelAdapter)
                else None
            )

        file = io.BytesIO()
        type("Pickler", (self._ray.cloudpickle.CloudPickler,), {"persistent_id": blank})(file).dump(context)
        return file.getvalue()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), IsvLensError):
                raise cause from None
            if isinstance(error, self._ray.exceptions.RayTaskError):
                raise
            raise ModelError(f"Workers keep dying, perhaps for lack of memory: {first_line(error)}") from error


@contextmanager
def ray_workers(model: Model, n: int | None = None, address: str | None = None) -> Iterator[RayWorkers]:
    """Workers for the `workers=` of the long functions, for the length of a `with` block.

    Args:
        model: from `load_model`. Each worker loads it again, in the same dtype, on a GPU if there are any.
            No pass runs on this copy, so it can stay on the CPU.
        n: how many; by default one for each GPU, or without GPUs one for each machine.
        address: of a running Ray cluster. Without one, a private Ray is started on this machine's loopback.
    """
    with connect(n, address) as cluster, started(cluster, model) as workers:
        yield workers


@contextmanager
def started(cluster: Cluster, model: Model | None) -> Iterator[RayWorkers]:
    workers = RayWorkers(cluster, model)
    try:
        workers.wait()
        yield workers
    finally:
        workers.close()
