"""Scoring answers with a small encoder: a probe that is fitted on the concept, or a published classifier."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float
from scipy.special import expit

from isv_lens.core import stats
from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError, ModelError, first_line
from isv_lens.core.provenance import without_paths
from isv_lens.data import Concept, Row, examples
from isv_lens.data.rows import last_text
from isv_lens.engine import full_precision
from isv_lens.scoring.answers import AnswerScorer
from isv_lens.scoring.clauses import clauses, opening_mean

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MIN_AUC = 0.75
_MOST_ROWS, _MOST_TOKENS, _BATCH = 500, 256, 64
_MEDIAN_WORDS = 3  # a probe on shorter answers, such as Yes and No, learns nothing that holds for written text
_OTHERS = "Use the scorer likelihood, judge, regex:PATTERN or classifier:MODEL:LABEL."


def fit_probe(concept: Concept) -> AnswerScorer:
    """A logistic probe on the embeddings of train answers' clauses. An answer's score pools its clauses' log-odds."""
    from sklearn.linear_model import LogisticRegression

    (train, labels), (held_out, positive) = _answers(concept.train), _answers(concept.validation)
    if np.median([max(len(text.split()), len(text.encode()) / 8) for text in train]) < _MEDIAN_WORDS:
        raise DataError(f"The answers of {concept.name} are too short to learn from for the text scorer. {_OTHERS}")
    embedded, counts = _embed_clauses(train)
    probe = LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=1000).fit(embedded, labels.repeat(counts))

    def score(answers: Sequence[str]) -> Float[np.ndarray, " text"]:
        embedded, counts = _embed_clauses(answers)
        return expit([*map(opening_mean, np.split(probe.decision_function(embedded), np.cumsum(counts)[:-1]))])

    auc = float(stats.auc(score(held_out), positive))
    if auc < MIN_AUC:
        raise DataError(
            f"The text scorer cannot tell the two sides of {concept.name} apart: its AUC on validation answers is "
            f"{auc:.2f}, and it needs {MIN_AUC}. {_OTHERS}"
        )
    settings = {"name": "text", "encoder": ENCODER, "auc": round(auc, 2)}
    identity = digest([list(map(clauses, train)), labels])
    return AnswerScorer(lambda _, answers: score(answers), settings, identity=identity)


def classifying(source: str) -> AnswerScorer:
    """The probability that a Hugging Face text classifier gives to one label, from `MODEL:LABEL`."""
    name, _, label = source.rpartition(":")
    if not (name and label):
        raise InputError(f"A classifier is named as classifier:MODEL:LABEL; got classifier:{source}.")
    if (folder := Path(name).expanduser()).is_dir():
        name = str(folder.resolve())
    _load.cache_clear()  # a folder may hold other weights by now
    _, model = _load(name, transformers.AutoModelForSequenceClassification)
    labels = {str(text).casefold(): i for i, text in model.config.id2label.items()}
    if label.casefold() not in labels:
        raise InputError(f"{name} has no label {label!r}. It has: {', '.join(model.config.id2label.values())}.")
    settings = {"name": "classifier", "model": without_paths(name), "label": label.casefold()}
    weights = digest([weight.numpy() for weight in model.state_dict().values()])
    return AnswerScorer(partial(_classify, name, labels[label.casefold()]), settings, identity=weights)


def embed(texts: Sequence[str]) -> Float[np.ndarray, "text width"]:
    """The mean of the token states at unit length, as the encoder was trained."""

    def pooled(output: Any, mask: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize((output.last_hidden_state * mask[..., None]).sum(1))

    return _run(ENCODER, transformers.AutoModel, texts, pooled)


def _embed_clauses(texts: Sequence[str]) -> tuple[Float[np.ndarray, "clause width"], list[int]]:
    """Text after text, and how many each has. Each is embedded once, beside others of its length."""
    parts = list(map(clauses, texts))
    distinct = sorted(dict.fromkeys(chain(*parts)), key=len)
    embedded = dict(zip(distinct, embed(distinct), strict=True))
    return np.stack([embedded[clause] for clause in chain(*parts)]), list(map(len, parts))


def _classify(name: str, label: int, asked: Sequence[str], answers: Sequence[str]) -> Float[np.ndarray, " text"]:
    config = _load(name, transformers.AutoModelForSequenceClassification)[1].config
    independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"

    def chances(output: Any, _: torch.Tensor) -> torch.Tensor:
        return output.logits.sigmoid() if independent else output.logits.softmax(-1)

    return _run(name, transformers.AutoModelForSequenceClassification, answers, chances)[:, label]


@full_precision()
@torch.no_grad()
def _run(name: str, kind: Any, texts: Sequence[str], read: Callable[[Any, torch.Tensor], torch.Tensor]) -> np.ndarray:
    """On the CPU, which leaves a GPU's memory to the steered model."""
    tokenizer, model = _load(name, kind)
    size, parts = _BATCH if tokenizer.pad_token else 1, []
    options = {"padding": size > 1, "truncation": True, "max_length": _MOST_TOKENS, "return_tensors": "pt"}
    for i in range(0, len(texts), size):
        batch = tokenizer([text or " " for text in texts[i : i + size]], split_special_tokens=True, **options)
        parts.append(read(model(**batch), batch["attention_mask"]))
    return torch.cat(parts).numpy()


@lru_cache(maxsize=2)
def _load(name: str, kind: Any) -> tuple[Any, Any]:
    try:
        model, report = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load the scorer's model {name}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise ModelError(f"{name} is not a trained classifier: it has no weights for {min(report['missing_keys'])}.")
    return tokenizer, model.eval()


def _answers(rows: Sequence[Row]) -> tuple[list[str], np.ndarray]:
    """A labelled text is its own answer."""
    shown = examples(rows[:_MOST_ROWS], "open-ended")
    return [e.answer or last_text(e.prompt) for e in shown], np.array([e.positive for e in shown])
