"""Every architecture that the installed TransformerLens lists, tiny and random, against plain Hugging Face.

python -m tests.benchmarks.families [FAMILY ...] [--out FILE]

Each outcome is added to FILE at once. Without names, the families that FILE holds are skipped, so a run can be resumed.
"""

import argparse
import json
import re
import tempfile
import traceback
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers as hf
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

import isv_lens as isv
from isv_lens.core.errors import ModelError, SlowRouteWarning, first_line
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.engine import BatchRunner
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from isv_lens.models.planning import plan_model
from tests.support import tiny
from tests.support.case import small_concept
from tests.support.families import tiny_config
from tests.support.plain import Plain


class Wrong(Exception):
    """A number that differs from plain Hugging Face's."""


class NotBuilt(Exception):
    """Hugging Face itself cannot run the tiny model."""


def build(config, folder):
    try:
        plain = Plain(tiny.save(tiny.random_model(config), folder))
        plain.model(torch.tensor([[5, 6, 7]]), use_cache=False)
    except Exception as error:
        raise NotBuilt(first_line(error)) from error
    return plain


def require_close(what, found, expected, tolerance=1e-3):
    found, expected = (torch.as_tensor(values).double() for values in (found, expected))
    error = (found - expected).norm() / expected.norm() if found.shape == expected.shape else torch.inf
    if not error <= tolerance:
        raise Wrong(f"{what} are off by {error:.2g}")


def families():
    """The model types, and the listed classes that transformers lacks: they need remote code, or are old spellings."""
    known = {name.lower(): name for name in CAUSAL.values()}
    classes = {name: known.get(name.lower(), name) for name in SUPPORTED_ARCHITECTURES}
    types = {getattr(hf, own).config_class.model_type for own in classes.values() if hasattr(hf, own)}
    return sorted(types), sorted(name for name, own in classes.items() if not hasattr(hf, own))


def compare_heads(model, plain, concept, folder):
    """Vectors, scores from the lowest and a high layer, and steered text in a padded batch."""
    questions, vectors = [row.prompt for row in concept.validation], isv.fit_vectors(model, concept, progress=False)
    if (planned := plan_model(folder).shape) != vectors.shape:
        raise Wrong(f"the plan has {planned}, and the model {vectors.shape}")
    ids = plain.ids(questions[0])
    require_close("the bridge's logits", model(torch.tensor([ids]))[0].detach(), plain.run(ids)[1])
    require_close("vectors", vectors.mu, plain.vectors(concept.train, concept.validation)[0])
    heads = [(vectors.shape.occupied[0], 1), (vectors.shape.occupied[-2], 2)]
    response = isv.RepresentationResponse(model, vectors, questions, 0.0, alphas=[-2, 3], progress=False)
    for method, alphas, tolerance in (("exact", [-2, 3], 2e-3), ("gradient", [-0.002, 0.002], 1e-2)):
        scores = response.spoof_scores(heads, method, extras=False)
        expected = [plain.spoof(vectors.mu, questions, head, scores[head].downstream, alphas) for head in heads]
        require_close(f"{method} scores", [scores[head].spoof for head in heads], expected, tolerance)
    prompts, offsets = [*questions[:7], "Hm?"], {head: 12 * vectors.mu[head] for head in heads}
    texts = isv.generate(model, prompts, isv.steer(vectors, heads, 12), max_new_tokens=6, progress=False)
    if texts[-3:] != [plain.text(prompt, 6, offsets) for prompt in prompts[-3:]]:
        raise Wrong("the texts differ")


@contextmanager
def adding(plain, layer, offset):
    """To the stream after a layer of the plain model."""

    def add(module, args, output):
        return output + offset if torch.is_tensor(output) else type(output)([output[0] + offset, *output[1:]])

    lists = (each for name, each in plain.model.named_modules() if re.search(r"(?<!encoder)\.(layers|h|blocks)$", name))
    with next(each for each in lists if len(each) == plain.n_layers)[layer].register_forward_hook(add):
        yield


def compare_site(kind, model, plain):
    """An offset in each layer, as the last heads see it. At the MLP it joins the stream, as the layer's last term."""
    lm, ids = ModelAdapter.of(model), plain.ids("Is it?")
    grid, last = lm.grid(kind), lm.shape.occupied[-1]
    readout = Readout(tuple(head for head in lm.shape.all_heads() if head.layer == last))
    runner, offset = BatchRunner(lm, [Text(tuple(ids)), Text(tuple(ids[:5]))]), torch.linspace(-1, 1, grid.d_head)
    for site in grid.all_heads()[:last]:
        found = runner.read(readout, [[Intervention(site, offset, 1.0)]])[0, 0]
        if kind == "mlp" and plain.model.config.model_type in _ACT_AFTER_THE_MLP:
            edits = {site.layer: lambda x: x + offset}
            expected = plain.wide(ids, kind, edits)[1]
        else:
            with adding(plain, site.layer, offset):
                expected = plain.run(ids)[0]
        require_close(f"{kind} offsets", found, expected[last, -1, : len(found)])


_ACT_AFTER_THE_MLP = ("gemma4", "gemma4_text", "gemma4_unified", "openai-gpt")


def outcome(family, folder):
    """What happened, and details. Only a traceback or a wrong number is a fault."""
    try:
        config = tiny_config(family)
        config.save_pretrained(folder)
    except Exception as error:
        return "not built", first_line(error)
    notes = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            plan_model(folder, must_fit=False)
            plain = build(config, folder)
            model = isv.load_model(folder, device="cpu", dtype="float32")
            compare_heads(model, plain, small_concept(), folder)
            slow = [str(each.message) for each in caught if each.category is SlowRouteWarning]
            for kind in ("resid", "mlp"):
                try:
                    compare_site(kind, model, plain)
                except ModelError as error:
                    notes.append(f"no {kind} sites: {error}")
        except ModelError as error:
            return "refused" if "\n" not in str(error) else "FAULT", str(error)
        except NotBuilt as error:
            return "not built", str(error)
        except Wrong as error:
            return "WRONG", str(error)
        except Exception:
            return "FAULT", traceback.format_exc(-3)
        route = "packed" if BatchRunner(ModelAdapter(model), [Text((5, 6))]).route.packs else "rows"
        later = [f"other sites: {each.message}" for each in caught if each.category is SlowRouteWarning]
    return f"matches, {'plain' if slow else route}", " ".join([*dict.fromkeys(slow or later), *notes])


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("families", nargs="*")
    options.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "isv-lens-families.json"))
    given = options.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    (types, absent), done = families(), json.loads(given.out.read_text()) if given.out.exists() else {}
    for family in given.families or [family for family in types if family not in done]:
        with tempfile.TemporaryDirectory() as folder:
            result, details = outcome(family, Path(folder))
        done[family] = result, details.replace(folder, family)
        given.out.write_text(json.dumps(done, indent=1))
        print(f"{family}: {result}. {done[family][1]}", flush=True)
    groups = defaultdict(list, {"not in transformers": absent})
    for family, (result, _) in sorted(done.items()):
        groups[result].append(family)
    for result, members in sorted(groups.items()):
        print(f"\n{result} ({len(members)}): {', '.join(members)}")


if __name__ == "__main__":
    main()
