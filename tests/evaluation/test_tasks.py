"""Through the real harness, on task files of our own."""

import functools
import json
import random
import shutil
import types

import numpy as np
import pytest
import yaml

import moe
from moe import cli
from moe.config.overrides import as_changes
from moe.data.special_tokens import SpecialTokens
from moe.data.template import find_template
from moe.study import worker
from moe.study.folder import SweepFolder
from moe.study.jobs import plan_jobs
from moe.study.ladder import read_ladder
from moe.study.sweep_file import load_sweep
from tests.training.small import FIXTURES, SMALL

lm_eval = pytest.importorskip("lm_eval")

RUN, SMOL = FIXTURES / "run_v1", "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDS = [
    {"question": "The capital of France is", "choices": ["Paris", "a large dog"], "answer": 0},
    {"question": "", "choices": ["Once upon a time", "é"], "answer": 1},
    {"question": "One, two, three, " * 9 + "one, two,", "choices": ["three", "four"], "answer": 0},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}} {{choices[0]}}"},
    "say": {
        "output_type": "generate_until",
        "doc_to_text": "So: {{question}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [", t", "\n"], "max_gen_toks": 6},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    source = f"import datasets\ndef read(**_): return {{'test': datasets.Dataset.from_list({RECORDS!r})}}"
    (folder / "local.py").write_text(source)
    perplexity = {"doc_to_target": " {{choices[0]}}", "metric_list": [{"metric": "perplexity"}]}
    for name, keys in (TASKS | {"perplexity": {"output_type": "loglikelihood", **perplexity}}).items():
        shared = {"task": name, "test_split": "test", "doc_to_text": "{{question}}"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | keys) + "custom_dataset: !function local.read\n")
    return folder


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, own, 0) for own in arguments]


@pytest.mark.exhaustive
def test_a_published_model_gets_the_scores_of_the_harnesss_own_back_end(tasks):
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    def responses(model):
        manager = TaskManager(include_path=str(tasks), include_defaults=False)
        samples = lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)["samples"]
        return {name: [own[0] for sample in samples[name] for own in sample["resps"]] for name in TASKS}

    ours = responses(moe.lm_eval_model(SMOL, seq_len=32, batch_size=3, overrides={"mesh.data": 1}))
    # In float32, PyTorch's own rounding exceeds the tolerance on some CPUs.
    theirs = responses(HFLM(SMOL, device="cpu", dtype="float64", max_length=32))
    np.testing.assert_allclose(ours["choose"], theirs["choose"], atol=1e-3)
    np.testing.assert_allclose(ours["roll"], theirs["roll"], atol=1e-3)
    assert ours["say"] == theirs["say"]
    assert {is_greedy for _, is_greedy in ours["choose"]} == {False, True}


@pytest.mark.parametrize("in_memory", [False, True])
def test_special_tokens_the_length_and_chats_are_those_of_the_harnesss_own_back_end(in_memory, tmp_path, capsys):
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM

    from tests.hf.families import make_chat_model

    make_chat_model(tmp_path)
    theirs = HFLM(str(tmp_path), device="cpu", dtype="float32")
    if in_memory:
        ours = moe.lm_eval_model(moe.hf.load(tmp_path), tokenizer=tmp_path)
    else:
        ours = moe.lm_eval_model(tmp_path, overrides={"mesh.data": 1})
    assert ours.max_length == theirs.max_length == 4096
    pairs = requests(("the cat", " sat"), ("", "the cat"))
    np.testing.assert_allclose(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), atol=1e-4)
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}, {"role": "it", "content": "c:\n"}]
    for is_open in (True, False):
        assert ours.apply_chat_template(chat, is_open) == theirs.apply_chat_template(chat, is_open)
    assert capsys.readouterr().err.count("refuses a system message") == 1


def test_generation_stops_at_a_special_token_that_a_task_names(tmp_path):
    from tests.hf.families import make_chat_model

    tokenizer = make_chat_model(tmp_path)
    model, prompt = moe.hf.load(tmp_path), tokenizer("the cat").input_ids
    (free,) = moe.generate(model, [prompt], max_new_tokens=6, temperature=0)
    # The special token takes the place of the third.
    turn, head = tokenizer.convert_tokens_to_ids("<|turn|>"), model.head.kernel
    head[...] = head[...].at[:, turn].set(head[...][:, free[2]] * 1.001)
    options = {"until": ["<|turn|>"], "max_gen_toks": 6, "num_beams": 1}
    (text,) = moe.lm_eval_model(model, tokenizer=tmp_path).generate_until(requests(("the cat", options)))
    assert text == tokenizer.decode(free[: free.index(free[2])])

    # An end token need not be special.
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": free[1]}))
    (text,) = moe.lm_eval_model(model, tokenizer=tmp_path).generate_until(requests(("the cat", options)))
    assert text == tokenizer.decode(free[: free.index(free[1])])


def test_a_models_repetition_penalty_applies_as_in_transformers(tmp_path, capsys):
    from tests.hf.families import make_chat_model, read, torch

    tokenizer = make_chat_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 3.0}')
    ids, end = tokenizer("the cat").input_ids, tokenizer.eos_token_id
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": end}))
    greedy = functools.partial(read(tmp_path).generate, torch.tensor([ids]), max_new_tokens=24, eos_token_id=end)
    want, plain = (greedy(**keys)[0, len(ids) :].tolist() for keys in ({}, {"repetition_penalty": 1.0}))
    assert want != plain
    words = "--prompt=the cat", "--temperature=0", "--max-new-tokens=24", "--json", "mesh.data=1"
    assert cli.main(["generate", str(tmp_path), *words]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == want
    adapter = moe.lm_eval_model(tmp_path, overrides={"mesh.data": 1})
    answers = adapter.generate_until(requests(("the cat", {"until": [], "max_gen_toks": 24})))
    assert answers == [tokenizer.decode(want, skip_special_tokens=True)]


def test_a_token_that_spans_the_join_of_context_and_choice_is_scored():
    adapter = moe.lm_eval_model(FIXTURES / "llama", overrides={"mesh.data": 1})
    assert adapter.tok_encode("of th")[-1] not in adapter.tok_encode("of the")
    for rest in ("", " people"):
        (merged, _), (clean, _) = adapter.loglikelihood(requests(("of th", f"e{rest}"), ("of", f" the{rest}")))
        assert merged == pytest.approx(clean)
        assert merged < -1
    with pytest.raises(moe.UsageError, match="adds no token"):
        adapter.loglikelihood(requests(("of", "")))


def test_samples_follow_the_harnesss_seeds_and_all_results_go_to_its_cache():
    adapter, handed = moe.lm_eval_model(RUN, seq_len=32, overrides={"mesh.data": 1}), []
    adapter.set_cache_hook(types.SimpleNamespace(add_partial=lambda *entry: handed.append(entry)))
    sampled = ("of", {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 1.0})

    def sample(python, numpy):
        random.seed(python)
        np.random.seed(numpy)
        lm_eval.utils.set_torch_seed(0)
        return adapter.generate_until(requests(sampled))[0]

    answers = [sample(*seeds) for seeds in [(0, 0), (1, 0), (0, 1), (0, 0)]]
    assert (len(set(answers)), answers[0]) == (3, answers[3])
    (score,), (total,) = (
        adapter.loglikelihood(requests(("a", "b"))),
        adapter.loglikelihood_rolling(requests(("ab" * 40,))),
    )
    assert handed[3:] == [
        ("generate_until", sampled, answers[3]),
        ("loglikelihood", ("a", "b"), score),
        ("loglikelihood_rolling", ("ab" * 40,), total),
    ]
    with pytest.raises(moe.UsageError, match="Give capacity_factor="):
        moe.lm_eval_model(RUN, overrides={"model.moe.capacity_factor": 0.1})


@pytest.mark.slow
def test_with_a_capacity_a_score_is_that_of_the_request_alone():
    pairs = [("Fellow", " citizens"), ("The state of the union is strong, and", " so are we"), ("a", "b")]
    model, want = moe.load(RUN), []
    model.set_capacity(0.5)
    for context, continuation in pairs:
        ids = np.array([list(f"{context}{continuation}".encode())])
        want.append(-float(model.token_losses(ids[:, :-1], ids[:, 1:])[0][0, -len(continuation) :].sum()))
    adapter = moe.lm_eval_model(
        RUN, capacity_factor=0.5, seq_len=64, batch_size=2, overrides={"mesh": {"data": 1, "expert": 2}}
    )
    np.testing.assert_allclose([score for score, _ in adapter.loglikelihood(requests(*pairs))], want, rtol=1e-5)


@pytest.mark.slow
def test_with_a_capacity_each_prompt_generates_as_a_group_of_its_own_length():
    prompts, options = ["of", "The state of the union"], {"max_gen_toks": 10, "until": []}
    adapter = moe.lm_eval_model(moe.load(RUN), tokenizer="bytes", capacity_factor=0.25, seq_len=64)
    for prompt, got in zip(prompts, adapter.generate_until(requests(*((p, options) for p in prompts))), strict=True):
        keys = {"max_new_tokens": 10, "temperature": 0, "capacity_factor": 0.25, "group_length": len(prompt) + 10}
        assert got == bytes(*moe.generate(moe.load(RUN), [list(prompt.encode())], **keys)).decode(errors="replace")


@pytest.mark.slow
def test_the_command_gives_a_table_and_a_plot(tasks, tmp_path, capsys):
    words = ["eval", str(RUN), "--tasks=choose,roll", f"--include-path={tasks}", "--seq-len=32", "mesh.data=1"]
    assert cli.main([*words, "--capacity-factors=none,0.5", f"--plot={tmp_path / 'a.png'}"]) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header == ["Task", "Metric", "0.5", "dropless"]
    assert rows[0][:2] == ["choose", "acc"]
    tight, dropless = next(row[2:] for row in rows if row[:2] == ["roll", "bits_per_byte"])
    assert tight != dropless
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    keys = "--tasks=perplexity", "--capacity-factors=none", "--json", f"--plot={tmp_path / 'a.png'}"
    assert cli.main([*words, *keys]) == 0
    assert ("perplexity", "perplexity") in {
        (row["task"], row["metric"]) for row in json.loads(capsys.readouterr().out)["results"]
    }
    assert cli.main([*words, "--num-fewshot=9"]) == 2
    assert "lm-eval cannot run choose, roll like this: Sample larger" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tasks=choose README.md", "takes the place of DATA"),
        ("README.md --limit=0", "--limit needs --tasks"),
        ("--tasks=choose --plot=a.txt", "must be a .png file"),
        ("--tasks=choose --chat", "has no chat template"),
        ("--tasks=choose --include-path=nowhere", "is no folder"),
    ],
)
def test_mistakes_are_named(words, message, capsys):
    assert cli.main(["eval", str(RUN), *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_chat_template_renders_as_in_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    source = """{{ bos_token }}{% for message in messages %}
        {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
        <{{ message.role }}>{% generation %}{{ message.content | tojson }}{% endgeneration %}{{ eos_token }}
        {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
    inner = moe.data.tokenizer.train_bpe(["a b"], 0, 257)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|endoftext|>", chat_template=source
    )
    theirs.save_pretrained(tmp_path)
    messages = [{"role": "system", "content": "<é>"}, {"role": "user", "content": "{{ 1 }}"}]
    template = find_template(None, tmp_path, inner, SpecialTokens())
    assert template.render(messages) == theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with pytest.raises(moe.UsageError, match="refuses these messages: no tools"):
        template.render([{"role": "tool", "content": ""}])


@pytest.mark.slow
def test_a_sweep_scores_its_runs_as_moe_eval_does_and_again_when_the_tasks_change(tasks, tmp_path, capsys):
    folder = shutil.copytree(tasks, tmp_path / "tasks")
    options = {"include_path": str(folder), "seq_len": 32}
    sweep = {"base": dict(as_changes(SMALL)), "settings": {"a": {}}, "seeds": [0], "run_dir": str(tmp_path / "out")}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(sweep | {"tasks": "roll", "task_options": options}))

    def planned(*words):
        return plan_jobs(load_sweep(tmp_path / "s.yaml", as_changes(words)), [])

    (job,) = (plan := planned()).jobs
    SweepFolder(tmp_path / "out").begin(plan, "")
    worker.work(job.config, job.capacities, job.inputs, None, job.tasks)
    (row,) = read_ladder(SweepFolder(tmp_path / "out")).table()
    capsys.readouterr()
    words = "--tasks=roll", f"--include-path={folder}", "--seq-len=32", "--capacity-factors=none", "--json"
    assert cli.main(["eval", str(job.run_dir), *words, f"--plot={tmp_path / 'a.png'}"]) == 0
    scores = {own["metric"]: own["value"] for own in json.loads(capsys.readouterr().out)["results"]}
    assert row["roll/bits_per_byte"] == scores["bits_per_byte"]
    assert planned(f"task_options.include_path={tasks}").jobs[0].status() == "finished"
    assert planned("task_options.limit=1").jobs[0].status() == "to evaluate"
    (folder / "local.py").write_text((folder / "local.py").read_text().replace("Paris", "Lyon"))
    assert planned().jobs[0].status() == "to evaluate"
