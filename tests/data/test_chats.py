"""Conversations as tokens, against `transformers` and against answers that are written out."""

import csv
import datetime
import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.data import chat_rows, chats, roles
from moe.data.conversations import Conversation, checked_messages
from moe.data.corpus import load_corpus
from moe.data.special_tokens import SpecialTokens
from moe.data.template import ChatTemplate, find_template
from moe.data.tokenizer import read_tokenizer, train_bpe
from moe.errors import UsageError
from tests.training.small import FIXTURES

MARKERS = ["<|im_start|>", "<|im_end|>", "<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"]
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
# Earlier reasoning is left out, a prompt opens the next, and calls follow the content.
THINKS = """{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}\
{{ (m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1]) | trim }}\
{{ '<|tool_call|>' + m.tool_calls | tojson if 'tool_calls' in m }}{{ '<|im_end|>\\n' }}{% endfor %}\
{{ '<|im_start|>assistant\\n<think>' if add_generation_prompt }}"""
ENDS = {"smollm2": "<|im_end|>", "granite": "<|end_of_text|>"}


def turns(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def published(name):
    return (FIXTURES / f"templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def tokenizer():
    pytest.importorskip("jinja2")
    found = train_bpe([(FIXTURES / "corpus.txt").read_text()], 0, 400)
    found.add_special_tokens(MARKERS)
    found.add_tokens(["<think>", "</think>"])
    return found


def scored_runs(tokens, tokenizer):
    """The text of each run of scored tokens. In bytes, $ stands for the stop."""
    edges = np.flatnonzero(np.diff(roles.is_scored(tokens), prepend=False, append=False))
    runs = [roles.ids_of(tokens[start:end]).tolist() for start, end in edges.reshape(-1, 2)]
    if tokenizer:
        return [tokenizer.decode(run, skip_special_tokens=False) for run in runs]
    return [bytes(run).replace(b"\xff", b"$").decode() for run in runs]


def marked(source, tokenizer, messages, **options):
    form = chats.ChatFormat(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), tokenizer)
    return form.marked(Conversation(messages, **options), scores_all=False, limit=10_000)


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]], ids=["own system", "given"])
def test_published_templates_give_the_ids_of_transformers_and_score_the_answers(name, system, tokenizer):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=published(name))
    messages = system + turns("the same", "the same", " très\r\nbien ", "", "assistant", "Yes.\n\n 好")
    tools = [{"name": "add", "parameters": {"a": "<b>"}}] if name == "granite" else None
    tokens = marked(published(name), tokenizer, messages, tools=tools)
    assert roles.ids_of(tokens).tolist() == theirs.apply_chat_template(messages, tools=tools)["input_ids"]
    assert scored_runs(tokens, tokenizer) == [answer + ENDS[name] for answer in ("the same", "", "Yes.\n\n 好")]
    prompt = chats.ChatFormat(ChatTemplate(published(name), {}), tokenizer).prompt(Conversation(messages[:-1]))
    assert prompt == theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]


def test_a_tokenizer_that_puts_a_space_before_a_text_gives_the_ids_of_transformers():
    transformers = pytest.importorskip("transformers")
    tokenizer = read_tokenizer(FIXTURES / "llama/tokenizer.json")
    source = (
        "{% for m in messages %}{{ '<s>[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content + '</s>' }}"
    )
    source += "{% endfor %}"
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(FIXTURES / "llama/tokenizer.json"))
    messages = turns("of the", "the people", "and", "of")
    tokens = marked(source, tokenizer, messages)
    assert roles.ids_of(tokens).tolist() == theirs.apply_chat_template(messages, chat_template=source)["input_ids"]
    assert [run.strip() for run in scored_runs(tokens, tokenizer)] == ["the people</s>", "of</s>"]


@given(
    st.lists(
        st.lists(st.sampled_from([*MARKERS, "<think>", "a", " ", "\n", "<|im_", "é"]), max_size=4),
        min_size=2,
        max_size=2,
    )
)
def test_what_a_message_spells_stays_text(tokenizer, pieces):
    question, answer = ("".join(own) for own in pieces)
    tokens = marked(published("smollm2"), tokenizer, turns(question, answer))
    ids = roles.ids_of(tokens).tolist()
    assert [own for own in map(tokenizer.id_to_token, ids) if own in MARKERS] == MARKERS[:2] * 3
    ending = f"user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    assert tokenizer.decode(ids, skip_special_tokens=False).endswith(ending)
    assert [run.lstrip() for run in scored_runs(tokens, tokenizer)] == [f"{answer.lstrip()}<|im_end|>"]


def test_a_template_that_drops_reasoning_and_writes_calls(tokenizer):
    messages = turns("a </think> b", "<think>hm</think> One.", "c", "", "d", "<think>so</think>Two.")
    messages[3]["tool_calls"] = [{"name": "<|im_end|>"}]
    tokens = marked(THINKS, tokenizer, messages)
    answers = ["One.<|im_end|>", '<|tool_call|>[{"name": "<|im_end|>"}]<|im_end|>', "so</think>Two.<|im_end|>"]
    assert scored_runs(tokens, tokenizer) == answers
    assert roles.ids_of(tokens).tolist().count(tokenizer.token_to_id("</think>")) == 1  # The user's is text.


def test_bytes_and_a_template_without_markers():
    pytest.importorskip("jinja2")
    assert scored_runs(marked(PLAIN, None, turns("é", "à b", "c", "d")), None) == ["à b\n", "d\n$"]
    assert scored_runs(marked(PLAIN, None, turns("é", "à b", "c", "d"), given=3), None) == ["d\n$"]


def test_a_template_may_move_the_system_prompt_and_not_lose_a_question():
    pytest.importorskip("jinja2")
    moving = "{% for m in messages[1:] %}{{ messages[0].content if m.role == 'user' and loop.revindex < 3 }}"
    moving += "{{ m.content }}{{ '?' if m.role == 'user' else '.' }}{% endfor %}"
    messages = [{"role": "system", "content": "s"}, *turns("a", "b", "c", "d")]
    assert scored_runs(marked(moving, None, messages), None) == ["b.", "d.$"]
    with pytest.raises(UsageError, match="leaves out a message of the user's"):
        marked("{% for m in messages[1:] %}{{ m.content }}{% endfor %}", None, messages[1:])
    with pytest.raises(UsageError, match="turns cannot be found"):
        marked("{% for m in messages %}{{ m.content | length }}{{ m.content }}{% endfor %}", None, messages)


def test_no_result_of_a_tool_is_scored_where_calls_and_last_answers_have_closers_of_their_own(tokenizer):
    """As in gpt-oss's template, where what ends an earlier answer also ends reasoning, and so is no stop to teach."""
    source = """{% for m in messages %}<|im_start|>{{ m.role }}\
{% if m.thinking and (messages[-1].role != 'assistant' or loop.last) %} {{ m.thinking }}<|im_end|>{% endif %}\
{% if m.tool_calls %} {{ m.tool_calls | tojson }}<|tool_call|>\
{% else %} {{ m.content }}{{ '<|end_of_text|>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endif %}\
{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}"""
    call = {"role": "assistant", "content": None, "thinking": "hm", "tool_calls": [{"x": None}]}
    messages = [*turns("a"), call, {"role": "tool", "content": "result"}, *turns("", "b", "c", "d")[1:]]
    messages[-1]["thinking"] = "so"
    answers = [' [{"x": null}]<|tool_call|>', " b", " so<|im_end|> d<|end_of_text|>"]
    assert scored_runs(marked(source, tokenizer, checked_messages(messages, "")), tokenizer) == answers
    assert chats.ChatFormat(ChatTemplate(source, {}), tokenizer).end_tokens == [
        tokenizer.token_to_id("<|end_of_text|>")
    ]


@given(st.lists(st.integers(1, 20), max_size=30))
def test_rows_hold_each_conversation_whole_and_once(lengths):
    given = [roles.marked(np.full(n, number), np.array([3] + [1] * (n - 1))) for number, n in enumerate(lengths)]
    rows = np.reshape(list(chat_rows.packed(given, 20)), (-1, 20)).astype(int)
    examples = [roles.as_example(np.append(row, roles.PADDING)) for row in rows]
    found = [own["tokens"][own["segment_ids"] == n].tolist() for own in examples for n in set(own["segment_ids"][:-1])]
    assert sorted(found) == [[number] * n for number, n in enumerate(lengths)]
    assert ((rows != roles.PADDING).sum(1) <= 10).sum() <= 1  # Two half-empty rows would have been one.


PAIRS = [(f'What is {n}, "é"?', f"It is\n{n}.") for n in range(40)]
OF_MESSAGES = [{"id": 1, "messages": turns(*pair)} for pair in PAIRS]
OF_PROMPTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
OF_LISTS = [{"prompt": turns(*pair)[:1], "completion": turns(*pair)[1:]} for pair in PAIRS]
OF_PARTS = [
    {"messages": [own | {"content": [{"type": "text", "text": own["content"]}], "name": None} for own in turns(*pair)]}
    for pair in PAIRS
]


def write(path, records):
    lines = "".join(json.dumps(record) + "\n" for record in records)
    match path.suffix:
        case ".jsonl":
            path.write_text(lines, encoding="utf-8-sig")
        case ".gz":
            path.write_bytes(gzip.compress(lines.encode()))
        case ".json":
            path.write_text(json.dumps(records, indent=1))
        case ".csv" | ".tsv":
            with path.open("w", newline="", encoding="utf-16") as file:
                table = csv.writer(file, dialect="excel" if path.suffix == ".csv" else "excel-tab")
                table.writerow(map(str.title, records[0]))
                table.writerows(
                    [own if isinstance(own, str) else json.dumps(own) for own in row.values()] for row in records
                )
        case _:
            arrow = pytest.importorskip("pyarrow")
            save = pytest.importorskip("pyarrow.parquet").write_table
            if path.suffix == ".arrow":
                save = pytest.importorskip("pyarrow.feather").write_feather
            save(arrow.Table.from_pylist(records), path)
    return str(path)


def corpus_of(path, **keys):
    pytest.importorskip("jinja2")
    return load_corpus(path, 0.2, **{"chat_template": PLAIN, "seq_len": 128} | keys)


def answers(tokens):
    return sorted(scored_runs(np.asarray(tokens), None))


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "json", "csv", "tsv", "parquet", "arrow"])
@pytest.mark.parametrize(
    "records", [OF_MESSAGES, OF_PROMPTS, OF_LISTS, OF_PARTS], ids=["messages", "prompts", "lists", "parts"]
)
def test_every_format_and_shape_of_record_gives_the_same_answers(ending, records, tmp_path):
    write(tmp_path / f"chats.{ending}", records)
    corpus = corpus_of(str(tmp_path))
    trained, held_out = answers(corpus.train), answers(corpus.held_out.tokens)
    assert sorted(trained + held_out) == sorted(f"{answer}\n$" for _, answer in PAIRS)
    assert corpus.held_out.scored == corpus.held_out.text_bytes == sum(map(len, held_out)) > 0
    assert corpus.sha256 == corpus_of(write(tmp_path / "plain.jsonl", OF_MESSAGES)).sha256


def test_what_is_too_long_or_has_no_answer_is_counted_and_never_cut(tmp_path, capsys):
    odd = [{"messages": turns("a", "b" * 9000)}, {"messages": turns("c")}, {"messages": []}, {"messages": None}]
    path, val_path = write(tmp_path / "a.jsonl", OF_MESSAGES[1:] + odd), write(tmp_path / "b.jsonl", OF_MESSAGES[:1])
    for _ in ("anew", "from the cache"):
        corpus = corpus_of(path, val_path=val_path)
        said = capsys.readouterr().err
        assert "1 of 42 conversations are longer than train.seq_len=128" in said
        assert "2 of 42 conversations have no answer" in said
        assert "Skipped 1 record whose chat is null" in said
    assert len(answers(corpus.train)) == 39
    with pytest.raises(UsageError, match=r"longer than train.seq_len=8, and none is left"):
        corpus_of(path, seq_len=8)


def test_all_scores_every_token_but_the_first(tmp_path):
    corpus = corpus_of(write(tmp_path / "a.jsonl", OF_MESSAGES), chat_loss="all")
    whole = sorted(f"ser: {question}\nassistant: {answer}\n$" for question, answer in PAIRS)
    assert sorted(answers(corpus.train) + answers(corpus.held_out.tokens)) == whole


def test_the_date_is_in_the_tokens_and_not_in_their_identity(tmp_path):
    path, dated = write(tmp_path / "a.jsonl", OF_MESSAGES), "{{ strftime_now('%Y') }}" + PLAIN
    one, other = (corpus_of(path, chat_template=dated, day=datetime.date(year, 1, 1)) for year in (2031, 2032))
    assert [bytes(roles.ids_of(own.train[:4]).tolist()) for own in (one, other)] == [b"2031", b"2032"]
    assert one.hashes == other.hashes != corpus_of(path).hashes


def test_a_template_comes_from_a_file_a_model_or_the_key(tokenizer, tmp_path):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ChatTemplate(PLAIN, {"eos_token": "<|im_end|>"}).save(tmp_path, [5])
    for named in (PLAIN, str(tmp_path), str(tmp_path / "chat_template.jinja")):
        found = find_template(named, None, tokenizer, SpecialTokens(end=0))
        assert (found.source, found.tokens) == (PLAIN, {"eos_token": "<|endoftext|>"})
    found = find_template(None, tmp_path, tokenizer, SpecialTokens(end=0))
    assert (found.source, found.tokens) == (PLAIN, {"eos_token": "<|im_end|>"})


def test_max_tokens_takes_the_first_conversations(tmp_path):
    path, val_path = write(tmp_path / "a.jsonl", OF_MESSAGES[:-1]), write(tmp_path / "b.jsonl", OF_MESSAGES[-1:])
    corpus = corpus_of(path, val_path=val_path, max_tokens=3 * 44)  # The bytes of one, in the template.
    assert answers(corpus.train) == [f"{answer}\n$" for _, answer in PAIRS[:3]]
    assert corpus.chats.tallies["data.path"]["kept"] == 3
    assert corpus.chats.end_tokens == [0xFF]


def test_a_template_and_a_tokenizer_without_any_end_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"no model could learn to stop.*data\.end_token"):
        corpus_of(write(tmp_path / "a.jsonl", OF_MESSAGES), tokenizer="bpe", bpe_size=260, end_token=None)


def test_an_answer_that_spells_the_column_is_no_header(tmp_path):
    records = [{"prompt": "An image or text?", "completion": "text"}, *OF_PROMPTS]
    corpus = corpus_of(write(tmp_path / "a.csv", records))
    assert "text\n$" in answers(corpus.train) + answers(corpus.held_out.tokens)


def test_a_table_of_examples_is_left_out_of_a_folder_of_text(tmp_path, capsys):
    write(tmp_path / "examples.csv", OF_PROMPTS)
    (tmp_path / "a.txt").write_text("Some text. " * 9)
    assert corpus_of(str(tmp_path)).chats is None
    assert "holds chats, and is left out" in capsys.readouterr().err


def test_a_record_with_text_is_read_as_text(tmp_path):
    corpus = corpus_of(write(tmp_path / "a.jsonl", [own | {"text": f"{n}"} for n, own in enumerate(OF_MESSAGES)]))
    assert corpus.chats is None
    assert corpus_of(str(tmp_path / "a.jsonl"), column="messages").trains_on_chats


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"messages": "hello"}, {}, r"line 41: 'messages' must be a list"),
        ({"messages": [{"speaker": "human", "text": "a"}]}, {}, "line 41: each message needs a role and a content"),
        ({"messages": [{"role": "user", "value": "a"}]}, {}, "line 41: each message needs a role and a content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "content must be text"),
        ({"prompt": "a", "completion": 3}, {}, "content must be text"),
        ({"prompt": "\ud83d", "completion": "a"}, {}, "line 41 holds something that is no text"),
        ({"prompt": str(turns("a")), "completion": str(turns("b"))}, {}, "or one written as JSON"),
        ({"prompt": "a"}, {}, "line 41 has no 'text'"),
        ({"text": "a"}, {}, "mixes chats"),
        (OF_MESSAGES[0], {"column": "mesages"}, "has no 'mesages'"),
        (OF_MESSAGES[0], {"chat_template": None}, "no chat template. Set data.chat_template"),
        (OF_MESSAGES[0], {"chat_template": "./absent.jinja"}, "is no file, no model and no Jinja"),
        (OF_MESSAGES[0], {"chat_template": "{{ messages + 1 }}"}, "cannot be rendered.*The conversation begins"),
    ],
)
def test_mistakes_are_named(record, keys, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        corpus_of(write(tmp_path / "a.jsonl", [*OF_MESSAGES, record]), **keys)
