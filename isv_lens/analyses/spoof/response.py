"""`RepresentationResponse`: spoof scores for many heads, by any of the three methods (Sec. 4)."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.spoof.gradient import sign_stability
from isv_lens.analyses.spoof.head_response import Curves, HeadResponse, Method
from isv_lens.analyses.spoof.quadrature import rules_for
from isv_lens.analyses.spoof.result import ScoreSettings, SpoofScores
from isv_lens.analyses.spoof.sweep import Sweep
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.cache import HERE, Cache, Store, Workers
from isv_lens.core.errors import DataError, InputError, check_option
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Head, Site, SiteLike
from isv_lens.data import Concept, stem_of
from isv_lens.data import questions as prompts_of
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat

DEFAULT_ALPHAS = tuple(range(-10, 11))
MIN_QUESTIONS = 8


class RepresentationResponse:
    """Measures how steering a head moves later heads along their own vectors, at each prompt's last token.

    Args:
        questions: a concept's rows, or question strings or chats. A whole concept means its validation rows.
        min_auc: the AUC that a downstream head needs; by default the concept's, usually 0.85.
        alphas: the steering strengths over which the slope is taken.
        seed: for the bootstrap over questions.
        transfer: accept vectors that were fitted on another model.
        batch_tokens: the most tokens in one pass.
        memo: keeps finished heads; a later call with the same one does not repeat them.
        workers: from `ray_workers`.
    """

    def __init__(
        self,
        model: Model,
        vectors: Vectors,
        questions: Iterable[Any] | Concept,
        min_auc: float | None = None,
        *,
        alphas: Iterable[float] = DEFAULT_ALPHAS,
        seed: int = 0,
        transfer: bool = False,
        batch_tokens: int | None = None,
        progress: bool = True,
        memo: Store | None = None,
        workers: Workers = HERE,
    ) -> None:
        self._memo, self._workers = memo, workers
        self.vectors, self.alphas, self.seed = vectors, check_alphas(alphas), seed
        self.min_auc = vectors.provenance.downstream_auc if min_auc is None else min_auc
        self._transfer, self._batch_tokens, self._progress = transfer, batch_tokens, progress
        self._model = ModelAdapter.of(model).model
        vectors.readers.require_discriminative(self.min_auc)
        prompts = prompts_of(
            questions.validation if isinstance(questions, Concept) else questions, vectors.provenance.setting
        )
        check_questions(prompts)
        chat = Chat(self._lm(), vectors.provenance.template_args)
        self._texts = [chat.encode(prompt) for prompt in prompts]
        self._counts = stats.resample_counts([stem_of(prompt) for prompt in prompts], stats.N_REPLICATES, seed)

    def spoof_scores(
        self, heads: SiteLike | Iterable[SiteLike], method: Method = "fast", *, stability: bool = False
    ) -> SpoofScores:
        """Each head's spoof score, with a 95% bootstrap interval over the questions.

        Args:
            method: `"exact"` measures every alpha. `"fast"` estimates the same slope from four, and measures
                more while it is in doubt. `"gradient"` gives all heads at once, but it is the limit of
                small alpha and not the paper's number.
            stability: also the share of refits on resampled train rows in which each head keeps its sign.
        """
        return self.collect(self.sweep(heads, method, stability=stability), method)

    def measure(self, head: SiteLike) -> HeadResponse:
        """One head's response in every downstream head, at every alpha."""
        return self.spoof_scores([head], "exact")[head]

    def sweep(
        self,
        heads: SiteLike | Iterable[SiteLike],
        method: Method = "fast",
        *,
        stability: bool = False,
        alphas_of: Mapping[Site, Iterable[float]] | None = None,
    ) -> Iterator[HeadResponse]:
        """As `spoof_scores`, but one head at a time as each is done. They start in layer order.

        `alphas_of` gives heads their own alphas, such as those at which they do not degrade the model.
        """
        check_option("method", method, Method)
        ordered = sorted(self.vectors.shape.heads(heads))
        lm = self._lm()
        cache = self._cache(lm, method)
        sample = lm, self.vectors, self._texts, self._counts, self.min_auc
        sweep = Sweep(*sample, method, ordered[0].layer, self._batch_tokens, self._progress)
        refits = self._refit_scores(lm, sweep, ordered) if stability and len(self.vectors.refit_mu) else None
        if method == "gradient":
            (stored,) = cache.map(sweep, Sweep.by_gradient, [ordered])
            responses: Iterable[HeadResponse] = map(_response, ordered, stored)
        else:
            responses = self._by_steering(cache, sweep, ordered, alphas_of or {})
        for one in responses:
            if refits is not None and one.downstream:
                one = replace(one, stability=sign_stability(one.spoof, refits[one.head]))
            yield one

    def collect(self, responses: Iterable[HeadResponse], method: Method) -> SpoofScores:
        """Responses from `sweep`, as a result that can be saved."""
        ordered = sorted(responses, key=lambda one: one.head)
        return SpoofScores(tuple(ordered), self.vectors.shape, self.settings(method), self.vectors.provenance)

    def settings(self, method: Method) -> ScoreSettings:
        return ScoreSettings(
            model=self._lm().info,
            vectors=self.vectors.digest,
            method=method,
            alphas=() if method == "gradient" else tuple(self.alphas.tolist()),
            downstream_auc=self.min_auc,
            n_questions=len(self._texts),
            questions_hash=hashlib.sha256(repr(sorted(t.tokens for t in self._texts)).encode()).hexdigest()[:32],
            seed=self.seed,
        )

    def describe_work(self, heads: Sequence[Site], method: Method, stability: bool) -> str:
        """What a sweep will take, before it starts. Heads that the memo holds cost nothing."""
        heads = [head for head, _ in self._cache(self._lm(), method).lacks([(head, self.alphas) for head in heads])]
        steered = len(rules_for(self.alphas, exact=method == "exact")[0].weights) * len(heads)
        work = {
            "exact": f"{steered:,} steered passes",
            "fast": f"{steered:,} steered passes, more where a score is in doubt,",
            "gradient": "one backward pass",
        }[method]
        refits = f", and {len(self.vectors.refit_mu) + 1} backward passes for stability"
        refits *= stability and len(self.vectors.refit_mu) > 0
        return f"{work} over {sum(len(text.tokens) for text in self._texts):,} tokens{refits}"

    def _cache(self, lm: ModelAdapter, method: Method) -> Cache:
        """The bootstrap's counts stand for the seed, and for which questions share a stem."""
        return Cache.of(self._memo, self._workers).within(
            model=lm.info,
            spoof=method,
            vectors=self.vectors.digest,
            texts=ascii(self._texts),
            counts=self._counts,
            min_auc=self.min_auc,
        )

    def _lm(self) -> ModelAdapter:
        lm = ModelAdapter(self._model)
        lm.check_owns(self.vectors.provenance, self.vectors.shape, self._transfer)
        return lm

    def _by_steering(
        self, cache: Cache, sweep: Sweep, heads: Sequence[Site], alphas_of: Mapping[Site, Iterable[float]]
    ) -> Iterator[HeadResponse]:
        """Layer order is also the order of falling cost, so that no worker is left with a long last unit."""
        units = [(head, check_alphas(alphas_of.get(head, self.alphas))) for head in heads]
        last = self.vectors.readers.discriminative(self.min_auc)[-1].layer
        costs = [max(0, last - head.layer) for head in heads]
        with progress_bar(f"Scoring {len(heads)} {self.vectors.shape.noun}s", sum(costs), self._progress) as bar:
            for i, response in cache.each(sweep, Sweep.by_steering, units):
                yield _response(heads[i], response)
                bar.update(costs[i])

    def _refit_scores(self, lm: ModelAdapter, sweep: Sweep, heads: Sequence[Site]) -> dict[Site, np.ndarray]:
        fits = [(vectors.refit_mu, vectors.refit_auc) for vectors in (self.vectors, self.vectors.readers)]
        (scores,) = self._cache(lm, "gradient").within(refits=fits).map(sweep, Sweep.refit_scores, [heads])
        return dict(zip(heads, np.array(scores).T, strict=True))


def _response(head: Site, stored: Mapping[str, Any]) -> HeadResponse:
    """A response as the cache gives it back."""
    curves = stored["curves"] and Curves(**{name: np.array(values) for name, values in stored["curves"].items()})
    downstream = tuple(Head(*pair) for pair in stored["downstream"])
    return HeadResponse(**{**stored, "head": head, "downstream": downstream, "curves": curves})


def check_alphas(alphas: Iterable[float]) -> Float[np.ndarray, " alpha"]:
    try:
        values = np.sort(np.array(list(alphas), dtype=np.float64))
    except (TypeError, ValueError):
        raise InputError(f"alphas must be a list of numbers; got {alphas!r}.") from None
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all() or (np.diff(values) == 0).any():
        raise InputError(f"A slope needs two or more distinct, finite alphas; got {values.tolist()}.")
    return values


def check_questions(prompts: Sequence[Any]) -> None:
    if (n := len({stem_of(prompt) for prompt in prompts})) < MIN_QUESTIONS:
        raise DataError(f"A spoof score needs at least {MIN_QUESTIONS} distinct questions; got {n}.")
