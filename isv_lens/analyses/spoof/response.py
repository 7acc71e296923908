"""`RepresentationResponse`: spoof scores for many heads, by any method (Sec. 4)."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.operators.through import Through
from isv_lens.analyses.spoof.gradient import Answers
from isv_lens.analyses.spoof.head_response import NEAR_ZERO, HeadResponse, Method
from isv_lens.analyses.spoof.quadrature import rules_for
from isv_lens.analyses.spoof.result import ScoreSettings, SpoofScores
from isv_lens.analyses.spoof.stability import needs_steering, sign_stability
from isv_lens.analyses.spoof.subsample import PILOT
from isv_lens.analyses.spoof.sweep import Steered, Sweep, Unit
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.cache import HERE, Cache, Store, Workers
from isv_lens.core.errors import DataError, InputError, check_option
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site, SiteLike
from isv_lens.data import Concept, Row, stem_of
from isv_lens.data import questions as prompts_of
from isv_lens.hooks import Bundle
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat
from isv_lens.scoring.likelihood import margin_terms
from isv_lens.scoring.protocol import Task

DEFAULT_ALPHAS = tuple(range(-10, 11))
MIN_QUESTIONS = 8
MAX_ALPHAS = 1001  # each may cost a pass for every head; the paper's largest set has 43


class RepresentationResponse:
    """Measures how steering a head moves later heads along their own vectors, at each prompt's last token.

    Args:
        questions: a concept's rows, or question strings or chats. A whole concept means its validation rows.
            Rows with a positive and a negative answer also give `behaviour`.
        min_auc: the AUC that a downstream head needs; by default the concept's, usually 0.85.
        alphas: the steering strengths over which the slope is taken.
        through: a bundle that steers each head once, such as `affine` or `fit_kernel` gives. Alpha then takes the
            place of its strength. The short cuts hold only for addition, so every score is `exact`, with no
            `near_zero`, `behaviour` or `stability`.
        seed: is recorded with the scores, none of which is random.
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
        through: Bundle | None = None,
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
        self.through = None if through is None else Through.of(through, vectors, self._lm(), transfer)
        vectors.readers.require_discriminative(self.min_auc)
        given = questions.validation if isinstance(questions, Concept) else questions
        given = list(given) if isinstance(given, Iterator) else given
        prompts = prompts_of(given, vectors.provenance.setting)
        self._answered = tuple(row for row in given if isinstance(row, Row) and row.positive and row.negative)
        check_questions(prompts)
        chat = Chat(self._lm(), vectors.provenance.template_args)
        self._texts = [chat.encode(prompt) for prompt in prompts]
        self._stems = [stem_of(prompt) for prompt in prompts]
        self._groups = stats.group_index(self._stems)

    def spoof_scores(
        self,
        heads: SiteLike | Iterable[SiteLike],
        method: Method = "fast",
        *,
        stability: bool = False,
        extras: bool = True,
    ) -> SpoofScores:
        """Each head's spoof score, with a 95% interval over the questions.

        Args:
            method: `"exact"` steers on every question at every alpha. `"fast"` estimates the same slope from four
                alphas and a few questions, and measures more while it is in doubt. `"sign"` stops once the sign is
                sure, which is all that `iti_rrf` needs: its size is rough, and it has no curves. `"gradient"` gives
                all heads at once, but it is the limit of small alpha and not the paper's number.
            stability: also the share of refits on resampled train rows in which each head keeps its sign.
            extras: also `near_zero` and `behaviour`, from backward passes that all heads share. Without them,
                no verdict is `reverses`.
        """
        return self.collect(self.sweep(heads, method, stability=stability, extras=extras), method)

    def measure(self, head: SiteLike) -> HeadResponse:
        """One head's response in every downstream head, at every alpha."""
        return self.spoof_scores([head], "exact")[head]

    def sweep(
        self,
        heads: SiteLike | Iterable[SiteLike],
        method: Method = "fast",
        *,
        stability: bool = False,
        extras: bool = True,
        alphas_of: Mapping[Site, Iterable[float]] | None = None,
    ) -> Iterator[HeadResponse]:
        """As `spoof_scores`, but one head at a time as each is done. They start in layer order.

        `alphas_of` gives heads their own alphas, such as those at which they do not degrade the model.
        """
        check_option("method", method, Method)
        ordered = sorted(self.vectors.shape.heads(heads))
        if self.through:
            method, stability, extras = operator_method(method), False, False
        lm = self._lm()
        answers = self._answers(lm) if extras else Answers()
        stability = stability and len(self.vectors.refit_mu) > 0
        sample = lm, self.vectors, self._texts, self._groups, answers, self.min_auc
        sweep = Sweep(*sample, ordered[0].layer, stability, self._batch_tokens, self._progress)
        shared, steered = self._cache(lm, "gradient"), self._cache(lm, method)
        strengths = {head: check_alphas((alphas_of or {}).get(head, self.alphas)) for head in ordered}
        units = [self._unit(head, alphas) for head, alphas in strengths.items()]
        predicts, with_interval = self._predicts(method, steered.lacks(units)), extras or method == "gradient"

        columns: dict[str, Any] = {}
        if with_interval or predicts:
            columns |= shared.within(of="questions").map(sweep, Sweep.near_zero, [(ordered, with_interval)])[0]
        gradients = dict(zip(ordered, columns.pop("gradients", ()), strict=False))
        if answers.texts:
            columns |= shared.within(answers=answers).map(sweep, Sweep.behaviour, [ordered])[0]
        if method == "gradient":
            columns |= zip(("spoof", "ci_low", "ci_high"), [columns[name] for name in NEAR_ZERO], strict=True)
            (blanks,) = shared.map(sweep, Sweep.blanks, [ordered])
            bare: Iterator[HeadResponse] = map(HeadResponse.from_plain, ordered, blanks, strict=True)
        else:
            bare = self._by_steering(steered, Steered(sweep, method, gradients if predicts else {}), units)
        beside = {head: {name: values[i] for name, values in columns.items()} for i, head in enumerate(ordered)}
        responses = (replace(response, **beside[response.head]) for response in bare)
        stability &= method != "sign"  # it depends on how far a score lies from 0
        yield from self._with_stability(shared, sweep, strengths, responses) if stability else responses

    def collect(self, responses: Iterable[HeadResponse], method: Method) -> SpoofScores:
        """Responses from `sweep`, as a result that can be saved."""
        ordered = sorted(responses, key=lambda response: response.head)
        return SpoofScores(tuple(ordered), self.vectors.shape, self.settings(method), self.vectors.provenance)

    def settings(self, method: Method) -> ScoreSettings:
        method = operator_method(method) if self.through else method
        return ScoreSettings(
            model=self._lm().info,
            vectors=self.vectors.digest,
            method=method,
            alphas=() if method == "gradient" else tuple(self.alphas.tolist()),
            downstream_auc=self.min_auc,
            n_questions=len(self._texts),
            questions_hash=hashlib.sha256(repr(sorted(t.tokens for t in self._texts)).encode()).hexdigest()[:32],
            seed=self.seed,
            operator=self.through.name if self.through else "add",
        )

    def describe_work(self, heads: Sequence[Site], method: Method, stability: bool, extras: bool = True) -> str:
        """The least and the most that a sweep will take, before it starts. Heads in the memo are not steered again."""
        work, todo = [], []
        if self.through:
            method, stability, extras = operator_method(method), False, False
        if method != "gradient":
            todo = self._cache(self._lm(), method).lacks([self._unit(head, self.alphas) for head in heads])
            n_heads = sum(bool(self.vectors.downstream_of(head, self.min_auc)) for head, *_ in todo)
            rules = rules_for(self.alphas, exact=method == "exact")
            least, most = (n_heads * len({a for rule in used for a in rule.weights}) for used in (rules[:1], rules))
            work.append(f"{least:,}{f' to {most:,}' * (most > least)} steered passes")
        backward = 2 if extras or method == "gradient" else int(self._predicts(method, todo))
        backward += extras and bool(self._answered)
        if refits := stability and method != "sign" and len(self.vectors.refit_mu) > 0:
            backward += len(self.vectors.refit_mu) + 1
        work += [f"{backward} backward passes"] * (backward > 0)
        at_most = "at most " * (method in ("fast", "sign") and len(self._texts) > PILOT)
        more = ", and more for the refits of heads in doubt" * (refits and method != "gradient")
        return f"{' and '.join(work)} over {at_most}{sum(len(text.tokens) for text in self._texts):,} tokens{more}"

    def _unit(self, head: Site, alphas: np.ndarray) -> Unit:
        return (head, alphas, self.through.only([head])) if self.through else (head, alphas)

    def _cache(self, lm: ModelAdapter, method: Method) -> Cache:
        """With all that the units of one method depend on, but for the answers."""
        return Cache.of(self._memo, self._workers).within(
            model=lm.cache_key,
            spoof_by=method,
            vectors=self.vectors.digest,
            texts=ascii(self._texts),
            groups=self._groups,
            min_auc=self.min_auc,
        )

    def _answers(self, lm: ModelAdapter) -> Answers:
        if not (rows := self._answered):
            return Answers()
        texts, row_of, weights = margin_terms(
            Task(lm, rows, self.vectors.provenance), rows, self.vectors.provenance.setting
        )
        group_of = dict(zip(self._stems, self._groups.tolist(), strict=True))
        groups = [group_of[row.stem] for row in rows]
        return Answers(texts, weights.tolist(), [groups[row] for row in row_of], groups)

    def _lm(self) -> ModelAdapter:
        lm = ModelAdapter(self._model)
        lm.check_owns(self.vectors.provenance, self.vectors.shape, self._transfer)
        return lm

    def _predicts(self, method: Method, todo: Sequence[Any]) -> bool:
        """Whether the gradients are needed, to predict the questions that are not steered on."""
        return method == "fast" and len(self._texts) > PILOT and len(todo) > 0

    def _by_steering(self, cache: Cache, steered: Steered, units: Sequence[Unit]) -> Iterator[HeadResponse]:
        """Layer order is also the order of falling cost, so that no worker is left with a long last unit."""
        last = self.vectors.readers.discriminative(self.min_auc)[-1].layer
        costs = [max(0, last - head.layer) for head, *_ in units]
        with progress_bar(f"Scoring {len(units)} {self.vectors.shape.noun}s", sum(costs), self._progress) as bar:
            for i, response in cache.each(steered, Steered.score, units):
                yield HeadResponse.from_plain(units[i][0], response)
                bar.update(costs[i])

    def _with_stability(
        self, cache: Cache, sweep: Sweep, alphas_of: Mapping[Site, np.ndarray], responses: Iterable[HeadResponse]
    ) -> Iterator[HeadResponse]:
        """Heads whose refits have to be steered come last, so that the workers are not held up for each."""
        cache = cache.within(refits=[(side.refit_mu, side.refit_auc) for side in (self.vectors, self.vectors.readers)])
        (scores,) = cache.map(sweep, Sweep.refit_scores, [list(alphas_of)])
        gradients, waiting = dict(zip(alphas_of, np.array(scores).T, strict=True)), []
        for response in responses:
            if not response.downstream:
                yield response
            elif response.method != "gradient" and needs_steering(response.spoof, gradients[response.head]):
                waiting.append(response)
            else:
                yield replace(response, stability=sign_stability(response.spoof, gradients[response.head]))
        units = [(response.head, alphas_of[response.head]) for response in waiting]
        for i, rough in cache.each(sweep, Sweep.refit_scores_by_steering, units):
            yield replace(waiting[i], stability=sign_stability(waiting[i].spoof, np.array(rough)))


def operator_method(method: Method) -> Method:
    """Gradients, quadrature and samples of the questions were all made for addition."""
    if method == "gradient":
        raise InputError("The gradient method holds only for addition. Under another operator, scores are exact.")
    return "exact"


def check_alphas(alphas: Iterable[float]) -> Float[np.ndarray, " alpha"]:
    try:
        values = np.sort(np.array(list(islice(alphas, MAX_ALPHAS + 1)), dtype=np.float64))
    except TypeError, ValueError:
        raise InputError(f"alphas must be a list of numbers; got {alphas!r}.") from None
    if len(values) > MAX_ALPHAS:
        raise InputError(f"Give at most {MAX_ALPHAS:,} alphas: each can cost a pass for every head. Space them wider.")
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all() or (np.diff(values) == 0).any():
        raise InputError(f"A slope needs two or more distinct, finite alphas; got {values.tolist()}.")
    return values


def check_questions(prompts: Sequence[Any]) -> None:
    if (n := len({stem_of(prompt) for prompt in prompts})) < MIN_QUESTIONS:
        raise DataError(f"A spoof score needs at least {MIN_QUESTIONS} distinct questions; got {n}.")
