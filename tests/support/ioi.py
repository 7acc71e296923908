"""Model-written prompts for the indirect-object task. Under GPT-2's tokenizer, all have one length."""

import random

NAMES = ["Anna", "Mark", "Laura", "Peter", "Alice", "David", "Sarah", "Tom", "Emma", "Paul", "Kate", "James"]
PLACES = ["measurer", "market", "office", "garden", "school", "beach"]
THINGS = ["ticket", "letter", "ring", "book", "key", "drink"]
TEMPLATE = "After {} and {} walked to the {}, {} handed a {} to"
CORRUPTIONS = ("names", "swap")


def pairs(n, corruption="names"):
    """The corrupted prompt has three other `names`; or, in a `swap`, the other person gives."""
    draw, found = random.Random(0), []
    for i in range(n):
        receiver, giver, *others = draw.sample(NAMES, 5)
        place, thing = draw.choice(PLACES), draw.choice(THINGS)
        both = (receiver, giver) if i % 2 else (giver, receiver)
        changed = others if corruption == "names" else (*both, receiver)
        clean, corrupted = (TEMPLATE.format(a, b, place, c, thing) for a, b, c in ((*both, giver), changed))
        found.append({"clean": clean, "corrupted": corrupted, "answer": f" {receiver}", "foil": f" {giver}"})
    return found
