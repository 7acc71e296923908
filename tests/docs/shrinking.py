"""Makes an example small by changing its arguments, as its reader could. Nothing in the package is touched."""

import ast
import inspect
import re
import shlex
from dataclasses import dataclass

import typer

from isv_lens import cli
from isv_lens.data.catalog import CATALOG
from tests.docs.stand_ins import small_concept

SIZES = {"top_k": 2, "ks": [2], "max_questions": 8, "max_test_questions": 8}
SEARCH = SIZES | {"alphas": [1], "steps": 1, "k": 2}
SIZES_OF = dict.fromkeys(["compare", "iti", "search_iti", "iti_rrf", "top"], SEARCH)
SIZES_OF |= {"mine": SIZES | {"alphas": [-2, -1, 1, 2]}, "localize": {}, "estimate_reproduction": {}}
WITHOUT_CONCEPT = {"diff", "features", "behaviours", "export"}  # unless they are given one
# A number in that range, unless it is a count.
LAYER = re.compile(r"(?<![\w:=])(?<!\d\.)(?<!rows )(?<!tokens )(1[2-57-9]|16(?=\.\d)|2\d)(?!\w)")
OWN_ROWS = {"train", "positives", "pairs", "texts"}


@dataclass
class Shrinker(ast.NodeTransformer):
    """`model` and `other` are the folders of two small models."""

    model: str
    other: str

    def shallow(self, code):
        """The examples' layers lie from 12 to 29, and the small model's from 0 to 5."""
        return LAYER.sub(lambda layer: str((int(layer[0]) - 10) // 4), code)

    def changes(self, name, given, accepted):
        """For a command or function that accepts these parameters, and was given those values."""
        changes = dict(SIZES_OF.get(name, SIZES))
        if "heads" in given:
            changes.pop("top_k", None)
        if isinstance(given.get("model", ""), str):
            changes["model"] = self.model
        if isinstance(given.get("other"), str):
            changes["other"] = self.other
        if name == "load_concept" and str(given.get("source")) in CATALOG:
            changes["source"] = small_concept(given["source"])
        concept = given.get("concept", None if name in WITHOUT_CONCEPT else "optimism")
        if isinstance(concept, str) and not OWN_ROWS & given.keys():
            changes |= {"concept": small_concept(concept)} | (
                {"rubric": concept} if given.get("scorer") == "judge" else {}
            )
        return {key: value for key, value in changes.items() if key in accepted}

    def command(self, line):
        """The arguments of `isv-lens`. An option that is given twice has its last value."""
        arguments = shlex.split(line, comments=True)
        command, rest = typer.main.get_command(cli.app), arguments
        while hasattr(command, "commands"):
            command, rest = command.commands[rest[0]], rest[1:]
        flags = {parameter.name: parameter.opts[0] for parameter in command.params}
        parsed = command.make_context(command.name, list(rest)).params
        given = {name: value for name, value in parsed.items() if value is not None}
        for name, value in self.changes(command.name, given, () if "dry_run" in given else flags).items():
            arguments += [flags[name], ",".join(map(str, value)) if isinstance(value, list) else str(value)]
        return arguments

    def call(self, function, /, *args, **keywords):
        if not (getattr(function, "__module__", None) or "").startswith("isv_lens"):
            return function(*args, **keywords)
        signature = inspect.signature(function)
        bound = signature.bind_partial(*args, **keywords)
        bound.arguments |= self.changes(function.__name__, bound.arguments, signature.parameters)
        return function(*bound.args, **bound.kwargs)

    def visit_Call(self, node):
        """A call of `a.b` goes through `call`, which the example finds under the name `shrinker`."""
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func, node.args = ast.parse("shrinker.call", mode="eval").body, [node.func, *node.args]
        return ast.fix_missing_locations(node)
