from isv_lens.core.cache import Cache
from isv_lens.core.progress import progress_bar
from isv_lens.data.quiz import load_quiz
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task
from isv_lens.scoring.writer import Writer
from tests.support.scripted import script_quiz


def test_a_bar_stops_at_its_total():
    with progress_bar("Working", 0.3, True) as bar:
        for _ in range(4):
            bar.update(0.1)
        assert bar.n == 0.3


def test_what_an_earlier_run_did_is_left_out_of_the_time_left():
    with progress_bar("Working", 100, True) as bar:
        bar.advance(80, earlier=True)
        bar.advance(10, earlier=False)
        assert "01:00 left" in bar.format_meter(**bar.format_dict | {"elapsed": 60})


def test_stored_answers_count_once_and_as_earlier_work(llama, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: True)
    task, cache, facts, told = Task(ModelAdapter(llama.model), ()), Cache(), load_quiz(), []
    Writer(task, cache).knows([()], facts[:16], 1)
    resumed = Writer(task, cache, lambda *news: told.append(news))
    for _ in range(2):
        resumed.knows([()], facts[:24], 1)
    assert told == [(16, True), (8, False)]
