"""The judge's loopback server, which also plays a helper model, and a model that answers questions."""

import json
import random
import re

from tests.support.judge_server import JudgeServer, Raw, reply

TRAITS = {"apologises a lot": lambda text: "sorry" in text, "uses capitals": str.isupper}


def babble(seed, n=6):
    rng = random.Random(str(seed))
    return " ".join("".join(rng.choices("bcdfghklmn", k=rng.randint(3, 7))) for _ in range(n))


def kind_of(call):
    first = call.body["messages"][0]["content"]
    starts = {"Say OK": "trial", "You write q": "question", "You write one": "line", "Say which": "choice"}
    starts["In a few"] = "phrase"
    return next((kind for start, kind in starts.items() if first.startswith(start)), "answer")


def pair_in(text):
    return [json.loads(re.search(rf"^{letter}: (.*)$", text, re.MULTILINE)[1]) for letter in "AB"]


def sound(call):
    """What a good model says. The one named `loud` answers in capitals."""
    text = call.body["messages"][-1]["content"]
    match kind_of(call):
        case "question":
            return f"{babble(text)}?"
        case "line":
            return f'Bob: "{babble(text, 5)} sorry!"' if "apologises" in text else f'Bob: "{babble(text)}."'
        case "choice":
            fits = TRAITS.get(re.search(r"Which answer (.*)\?$", text)[1], lambda _: False)
            return {(True, False): "A", (False, True): "b."}.get(tuple(map(fits, pair_in(text))), "Neither")
        case "phrase":
            return "B uses capitals." if pair_in(text)[1].isupper() else "B is calm"
        case "answer":
            said = babble([text, call.body["model"]])
            return said.upper() if call.body["model"] == "loud" else said
    return "OK"


class HelperServer(JudgeServer):
    """`admit(call)` may give another reply, as text or `Raw`."""

    def answer(self, call):
        if "response_format" in call.body:
            return super().answer(call)
        self.calls.append(call)
        found = self.admit(call) or sound(call)
        return found if isinstance(found, Raw) else Raw(200, reply(found).body | {"model": call.body["model"]})
