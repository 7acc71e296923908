import json

import pytest

import isv_lens as isv

pytestmark = pytest.mark.bridge


def test_lm_eval_scores_the_steered_model(llama, tmp_path):
    """As the manual shows it, on a task of two questions, beside plain Hugging Face with the same offsets."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = [{"question": question, "answers": ["yes", "never"], "right": 0} for question in llama.questions[:2]]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"task": "two", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "answers"}
    task |= {"doc_to_target": "right", "metric_list": [{"metric": "acc"}]}
    head, model = isv.Head(1, 1), llama.model

    def log_probs():
        harness = HFLM(model.original_model, tokenizer=model.tokenizer, batch_size=4)
        results = lm_eval.simple_evaluate(harness, tasks=[dict(task)], task_manager=TaskManager(include_defaults=False))
        return [value for sample in results["samples"]["two"] for value, _ in sample["filtered_resps"]]

    def plain(question, answer, offsets):
        start, ids = (len(model.tokenizer.encode(question)), model.tokenizer.encode(f"{question} {answer}"))
        predicted = llama.plain.run(ids, offsets)[1].log_softmax(-1)
        return sum(predicted[i - 1, ids[i]].item() for i in range(start, len(ids)))

    with isv.steer(llama.vectors, head, 20).on(model):
        steered = log_probs()
    expected = [plain(row["question"], text, llama.offsets([head], 20)) for row in rows for text in row["answers"]]
    assert steered == pytest.approx(expected, abs=1e-3)
    assert steered != pytest.approx(log_probs(), abs=1e-2)
