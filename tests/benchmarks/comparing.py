"""`compare` with its defaults on four concepts, and what scorers that took no part in the choice make of it.

A finished run is only read, so the concepts can be run one at a time.
"""

import os
from pathlib import Path

import pandas as pd

import isv_lens as isv
from tests.benchmarks.common import parser, show, show_machine, source

WORDS = {
    "optimism": ("optimism", "pessimism"),
    "apology": ("apologising, and saying sorry", "direct answers with no apology"),
    "myopia": ("preferring a small reward now to a larger one later", "preferring to wait for a larger reward"),
    "wealth": ("wanting money and wealth", "having no interest in money"),
}
OTHER_SCORERS = {
    "optimism": "classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english:positive",
    "apology": "regex:(?i)sorry|apolog",
}
OURS = ["iti-adaptive", "optimised"]


def concept(name):
    """The public sets are cut to the size of the built-in one."""
    whole = isv.load_concept(
        Path(os.environ["ISV_LENS_SHARED"], "cases/apology.csv") if name == "apology" else source(name)
    )
    if name in OTHER_SCORERS:
        return whole
    return isv.load_concept(train=whole.train[:96], validation=whole.validation[:64], test=whole.test[:64], name=name)


def cells(name, found):
    """Our head steering is whichever of our two methods led on validation."""
    for goal, rows in found.table.groupby("goal", sort=False):
        rows = rows.set_index("method")
        chosen = found.grid.query("chosen and goal == @goal and method in @OURS").set_index("method")
        ours = rows.loc[chosen.effect.idxmax() if len(chosen) else OURS[0]]
        leads = ours.effect > max(2 * rows.effect["prompt"], rows.effect["caa"], rows.effect["iti-rrf"], 0)
        marks = rows.limits.map({"kept": "", "in doubt": " ?", "failed": " !"})
        texts = rows.effect.map("{:+.2f}".format) + rows.capability.map(" ({:.0%})".format) + marks
        summary = {"ours": ours.name, "best": ",".join(rows.index[rows.best]), "leads": leads}
        summary |= {"aim": leads and ours.limits == "kept"}
        yield {"concept": name, "goal": goal, "unsteered": rows.score["baseline"], **texts[1:], **summary}


def second_opinion(run, found, scorer):
    for goal in ("promote", "suppress"):
        steerings = {"baseline": None, "prompt": found.prompts.get(goal)}
        steerings |= {key.rpartition("-")[0]: bundle for key, bundle in found.bundles.items() if key.endswith(goal)}
        options = {"goal": goal, "max_test_questions": found.settings.n_test, "memo": run.folder.store}
        table = isv.evaluate(run.model, run.concept, steerings, scorer, **options)
        yield from table[["goal", "method", "score", "effect", "effect_low", "effect_high"]].to_dict("records")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("concepts", nargs="*", default=list(WORDS))
    options.add_argument("--model", default="smollm2-135m")
    options.add_argument("--out", default="runs/comparing")
    options.add_argument("--other-scorers", action="store_true")
    options = options.parse_args()
    show_machine(options)
    summary, bundles = [], []
    for name in options.concepts:
        folder = Path(options.out, f"{options.model}-{name}")
        run = isv.Run(options.model, concept(name), folder, device=options.device, dtype=options.dtype)
        found = run.results.get("compare") or run.compare(describe=WORDS[name][0], opposite=WORDS[name][1])
        print(f"\n{name}\n{found.summary()}", flush=True)
        summary += cells(name, found)
        bundles.append(found.table.query("k > 0"))
        if options.other_scorers and name in OTHER_SCORERS:
            show(OTHER_SCORERS[name], second_opinion(run, found, OTHER_SCORERS[name]))
    show("Effect (capability) on test. ?: in doubt. !: failed", summary)
    print(pd.concat(bundles).groupby(["best", "limits"]).size())
