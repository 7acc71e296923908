"""Rotary embeddings whose frequencies depend on the longest text in a pass: LongRoPE and dynamic NTK.

Every text must get the frequencies that it would get alone, on a freshly loaded model.
"""

import math
from dataclasses import dataclass

from torch import nn

from isv_lens.models.adapter import ModelAdapter


@dataclass(frozen=True)
class Rotary:
    switches: tuple[int, ...]  # above each of these lengths, LongRoPE takes its long factors
    grows_from: float  # above this length, dynamic NTK has other frequencies for every length

    @classmethod
    def of(cls, lm: ModelAdapter) -> "Rotary":
        if lm.hugging_face is None:
            cfg = lm.model.cfg
            return cls((), (cfg.train_seq_length or cfg.n_ctx) if cfg.use_dynamic_ntk_rope else math.inf)
        config = lm.hugging_face.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        ropes = [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]  # for each kind of layer
        switches = [r["original_max_position_embeddings"] for r in ropes if r.get("rope_type") == "longrope"]
        dynamic = any("dynamic" in r.get("rope_type", "") for r in ropes)
        return cls(tuple(switches), config.max_position_embeddings if dynamic else math.inf)

    def regime(self, length: int) -> tuple[float, ...]:
        """Texts may share a pass only where this agrees."""
        return *(length > switch for switch in self.switches), max(length, self.grows_from)

    def reset(self, model: nn.Module | None) -> None:
        """In a Hugging Face model, dynamic NTK keeps the frequencies of the longest text that it has seen."""
        for module in model.modules() if model and self.grows_from < math.inf else ():
            for name, value in list(vars(module).items()):
                if name.endswith("max_seq_len_cached") and value > self.grows_from:
                    layer_type = name.removesuffix("max_seq_len_cached")
                    setattr(module, f"{layer_type}inv_freq", getattr(module, f"{layer_type}original_inv_freq"))
                    setattr(module, name, self.grows_from)
