"""Results of any size with no model behind them."""

import shlex
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch

import isv_lens as isv
from isv_lens.analyses.mining.curve import Curve
from isv_lens.analyses.mining.result import MiningSettings
from isv_lens.analyses.spoof.head_response import Curves
from isv_lens.analyses.spoof.result import ScoreSettings
from isv_lens.analyses.steering.result import ItiSettings
from isv_lens.core.provenance import ModelInfo, Provenance
from isv_lens.run.folder import RunFolder

MARKUP = '</script><img src=x onerror="window.ran=1"><b>$x$ &amp; {{ 7 }}'
ALPHAS = np.array([-40.0, -20, -8, -4, -2, 0, 2, 4, 8, 20, 40])
SOUND = (ALPHAS >= -4) & (ALPHAS <= 8)


@dataclass
class Synthetic:
    """Of the heads in order of AUC, every third is inverted, and the fifth has too wide an interval to tell."""

    size: tuple[int, int] = (6, 4)
    n_scored: int = 8
    text: str = "optimism"  # stands wherever a user's or a model's text can
    method: str = "fast"
    ks: tuple[int, ...] = (2, 4)
    alphas: tuple[float, ...] = (0.5, 1, 2)
    site: str = "head"

    @cached_property
    def model(self):
        return ModelInfo(name=self.text, revision=None, dtype="float32", fingerprint="f" * 32)

    @cached_property
    def vectors(self):
        rng, positive = np.random.default_rng(0), np.arange(120) % 2 == 0
        gaps = 3 * rng.random(self.size) ** 2
        gaps[-1, min(1, self.size[1] - 1)] = 5  # the best head has none downstream
        projections = rng.normal(size=(120, *self.size)) + positive[:, None, None] * gaps
        source = {"model": self.model, "concept": self.text, "data_hash": "d" * 32, "setting": "open-ended"}
        source |= {"read": "last", "template_args": {}, "seed": 0, "min_auc": 0.85, "downstream_auc": 0.85}
        mu = torch.from_numpy(rng.normal(size=(*self.size, 2))).float()
        tensors = mu, torch.from_numpy(projections), torch.from_numpy(positive), mu[None], mu[None, ..., 0]
        readers = None if self.site == "head" else Synthetic((self.size[0], 4), text=self.text).vectors
        return isv.Vectors(*tensors, Provenance(**source, site=self.site), readers)

    @cached_property
    def scores(self):
        rng, responses = np.random.default_rng(1), []
        for i, head in enumerate(self.vectors.top(self.n_scored)):
            later, found = self.vectors.downstream_of(head), {}
            if later:
                gamma = (-1 if i % 3 == 1 else 1) * rng.uniform(0.02, 0.1) * rng.normal(1, 0.6, len(later))
                alphas, spoof, width = np.linspace(-10, 10, 5), gamma.mean(), 1 if i == 4 else 0.001
                kappa = np.outer(alphas, gamma) + np.outer(alphas**2, rng.normal(0, 0.001, len(later)))
                auc = np.array([self.vectors.readers.auc[one].item() for one in later])
                parts = alphas, kappa, gamma, auc, kappa, auc, auc, np.full(len(alphas), 64)
                curves = None if self.method == "gradient" else Curves(*parts)
                found = {"spoof": spoof, "ci_low": spoof - width, "ci_high": spoof + width, "curves": curves}
            responses.append(isv.HeadResponse(head, self.vectors.auc[head].item(), self.method, later, 0, **found))
        settings = {"method": self.method, "alphas": (), "downstream_auc": 0.85, "n_questions": 60, "seed": 0}
        settings = ScoreSettings(model=self.model, vectors=self.vectors.digest, questions_hash="q", **settings)
        return isv.SpoofScores(tuple(responses), self.vectors.shape, settings, self.vectors.provenance)

    @cached_property
    def mining(self):
        rng, heads, points, samples = np.random.default_rng(2), [], [], []
        for i, one in enumerate(self.scores):
            slope, selected = (-1 if i % 3 == 1 else 1) * rng.uniform(0.005, 0.03) * (i != 5), i in (1, 2, 3, 4)
            for split, direction in [("validation", "mu"), ("validation", "random")] + [("test", "mu")] * selected:
                values = 0.5 + 0.4 * np.tanh(ALPHAS * slope * (direction == "mu")) + rng.normal(0, 0.004, len(ALPHAS))
                curve, key = Curve(ALPHAS, values[:, None], ~SOUND), {**one.head.columns, "split": split}
                own = {"direction": direction, "alpha": ALPHAS, "score": values, "degraded": ~SOUND}
                own |= {"band_low": values - abs(ALPHAS) / 200, "band_high": values + abs(ALPHAS) / 200}
                points.append(pd.DataFrame(key | own))
                row = {"auc": one.auc, "kind": curve.kind(0.5, 0.02), "spoof": one.spoof, "selected": selected}
                heads += [key | curve.statistics | row | {"alpha_min": -4.0, "alpha_max": 8.0}] * (direction == "mu")
            samples += [{**one.head.columns, "alpha": a, **self._sample(a)} for a in (-8.0, -4.0, 8.0)] * selected
        settings = {"alphas": tuple(ALPHAS), "test_alphas": None, "stop_at_first": False, "extremes": None}
        settings |= {"max_questions": None, "min_auc": 0.85, "downstream_auc": 0.85, "min_mono": 0.5}
        settings = MiningSettings(**self._shared, **settings, min_effect=0.02, n_selected=2)
        frames = pd.DataFrame(heads), pd.concat(points, ignore_index=True), pd.DataFrame(samples)
        return isv.Mining(*frames, 0.02, settings, self.vectors.provenance)

    @cached_property
    def search(self):
        """ITI-RRF wins at promoting and loses at suppressing. The last cell scores best, and is degraded."""
        table, grid, samples, chosen = [], [], [], (self.ks[-1], self.alphas[-2])
        for goal, sign, shifts in (("promote", 1, (0, 0.05, 0.15, 0.02)), ("suppress", -1, (0, 0.2, 0.1, 0.03))):
            for method, shift in zip(("baseline", "iti", "iti-rrf", "random-flip"), shifts, strict=True):
                key, score, gain = {"method": method, "goal": goal}, 0.5 + sign * shift, shift - shifts[1]
                k, alpha = (chosen[0], sign * chosen[1]) if shift else (0, 0.0)
                row = {"k": k, "alpha": alpha, "score": score, "ci_low": score - 0.02, "ci_high": score + 0.03}
                row |= {"gain": gain, "gain_low": gain - 0.01, "gain_high": gain + 0.01}
                table.append(key | row | {"degraded": 0.0, "flipped": int(shift and method != "iti"), "missing": 0})
                samples.append(key | self._sample(method))
                for k, size in [(k, a) for k in self.ks for a in self.alphas] if method.startswith("iti") else ():
                    cell = {"k": k, "alpha": sign * size, "score": 0.5 + sign * shift * k * size / np.prod(chosen)}
                    cell |= {"degraded": (k, size) == (self.ks[-1], self.alphas[-1]), "degraded_share": 0.0}
                    grid.append(key | cell | {"chosen": (k, size) == chosen})
        settings = {"ks": self.ks, "alphas": self.alphas, "n_validation": 60, "n_test": 50, "ranking": "auc"}
        settings = ItiSettings(**self._shared, **settings, spoof=self.scores.settings, scaling="raw")
        return isv.ItiSearch(*map(pd.DataFrame, (table, grid, samples)), {}, settings, self.vectors.provenance)

    def save(self, folder, stages=("spoof", "mine", "iti")):
        repeat = {"commands": [shlex.join(["isv-lens", "spoof", "--concept", self.text])]}
        RunFolder(folder).write_sections(
            {"model": self.model.model_dump(), "concept": {"name": self.text}, "repeat": repeat}
        )
        self.vectors.save(folder / "vectors")
        for stage in stages:
            getattr(self, {"spoof": "scores", "mine": "mining", "iti": "search"}[stage]).save(folder / stage)
        return folder

    @property
    def _shared(self):
        return {"model": self.model, "vectors": self.vectors.digest, "scorer": {"name": self.text}, "seed": 0}

    def _sample(self, source):
        return {"question": f"Why {self.text}?", "answer": f"{source} says {self.text}", "degraded": source == "iti"}
