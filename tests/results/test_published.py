import pytest

from isv_lens.paper import published

SHORT = {"corrigibility": "Cor", "myopia": "Myo", "refusal": "Ref", "wealth": "Wea", "truthfulqa": "TQA"}


def test_table_1_agrees_with_what_the_papers_prose_says_of_it():
    table = published.steering().pivot(index=["model", "concept", "goal"], columns="method", values="score")
    gains = (table["iti-rrf"] / table["iti"] - 1) * [1 if goal == "promote" else -1 for *_, goal in table.index]
    assert (len(gains), (gains > 0).sum()) == (30, 27)
    assert (round(100 * gains[gains > 0].min(), 1), round(100 * gains.max())) == (0.9, 138)
    assert gains.idxmax() == ("gemma-3-12b", "corrigibility", "promote")
    assert {model for model, *_ in gains[gains < 0].index} == {"qwen-2.5-14b"}


@pytest.mark.parametrize(("number", "columns"), [(1, ["score"]), (3, ["std"]), (4, ["k", "alpha"])])
def test_every_cell_is_the_papers(shared, number, columns):
    text = (shared / "papers" / "inverted-steering-vectors.txt").read_text()
    models, concepts, *lines = text.split(f"\nTable {number}: ")[1].split("\n\n")[1].splitlines()
    assert [name.split()[0].lower() for name in models.split("\t") if name] == [
        model.split("-")[0] for model in published.MODELS
    ]
    assert concepts.split("\t")[-15:] == [SHORT[name] for name in published.CONCEPTS] * 3
    table, goal, seen = published.steering(), "promote", 0
    for label, *cells in (line.split("\t") for line in lines):
        if not cells:
            goal = label.split()[0].lower()
            continue
        if label:
            method, names = label.split()[0].lower(), iter(columns)
        rows = table[(table.goal == goal) & (table.method == method)]
        assert rows[next(names)].tolist() == list(map(float, cells[-15:]))
        seen += 1
    assert seen == (8 if number == 4 else 5)
