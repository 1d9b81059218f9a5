"""Records of chats as people write them, and as `datasets` stores them."""

import json

import numpy as np
import pytest
import yaml

from moe.data import roles
from moe.data.conversations import Conversation
from moe.data.corpus import load_corpus
from moe.data.data_file import DataFile
from moe.data.readers import Reader
from moe.data.tokenizer import read_tokenizer
from moe.errors import UsageError
from tests.data.test_chats import PLAIN, scored_runs, turns, write
from tests.training.small import FIXTURES

SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"a": None}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def read(path, records=None):
    if records is not None:
        write(path, records)
    with path.open("rb") as file:
        return list(Reader().records(file, DataFile.local(path)))


def sharegpt(**speakers):
    return [{"from": speaker, "value": value} for speaker, value in speakers.items()]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "messages": turns("Add.\n\n1 2", "3")},
        {"system": "Be brief.", "messages": [SYSTEM, *turns("Add.\n\n1 2", "3")]},
        {"system": "Be brief.", "prompt": "Add.\n\n1 2", "completion": "3"},
        {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": "3"},
        {"system": "", "conversations": sharegpt(system="Be brief.", human="Add.\n\n1 2", gpt="3")},
        {"conversation": [SYSTEM, {"role": " User", "content": "Add.\n\n1 2"}, *sharegpt(gpt="3")]},
    ],
    ids=["system field", "system twice", "prompt", "Alpaca", "ShareGPT", "both kinds of message"],
)
def test_the_usual_shapes_are_one_conversation(record, ending, tmp_path):
    assert read(tmp_path / f"a.{ending}", [record]) == [Conversation([SYSTEM, *turns("Add.\n\n1 2", "3")])]


def test_calls_tools_and_history_in_their_older_forms(tmp_path):
    spoken = sharegpt(human="a", function_call=json.dumps(CALL["function"]), observation="2")
    logged = [
        *turns("a"),
        {"role": "assistant", "function_call": CALL["function"]},
        {"role": "function", "content": "2"},
    ]
    records = [
        {"conversations": spoken, "tools": json.dumps([json.dumps(TOOL)])},
        {"messages": logged, "functions": [TOOL["function"]]},
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
    ]
    one, other, with_history = read(tmp_path / "a.jsonl", records)
    assert one == other
    assert [own["role"] for own in one.messages] == ["user", "assistant", "tool"]
    assert (one.messages[1]["tool_calls"], one.tools) == ([CALL], [TOOL])
    assert with_history.messages == turns("a", "b", "c", "d")


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_a_completion_that_is_json_stays_text(ending, tmp_path):
    completion = json.dumps(turns("a", "b"))
    (chat,) = read(tmp_path / f"a.{ending}", [{"prompt": "In JSON.", "completion": completion}])
    assert chat.messages == turns("In JSON.", completion)


def test_arrows_json_type_gives_what_datasets_reads(tmp_path):
    datasets = pytest.importorskip("datasets", minversion="5")
    messages = [*turns("a"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    record = {"messages": messages, "tools": [TOOL], "chat_template_kwargs": {"mode": None}}
    calls = datasets.List(datasets.Json())
    message = {"role": datasets.Value("string"), "content": datasets.Json(), "tool_calls": calls}
    features = {"messages": datasets.List(message), "tools": calls, "chat_template_kwargs": datasets.Json()}
    stored = datasets.Dataset.from_list([record], features=datasets.Features(features))
    stored.to_parquet(tmp_path / "a.parquet")
    stored.save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "a.parquet", *(tmp_path / "saved").glob("*.arrow")):
        assert read(path) == [Conversation(messages, [TOOL], options={"mode": None})]


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "weight must be 0 or 1"),
        ({"messages": [{"role": "assistant", "content": "a", "thinking": ["b"]}]}, "reasoning must be text"),
        ({"messages": [{"role": "user", "content": {"text": "a", "count": 7}}]}, "content must be text"),
        ({"messages": [SYSTEM], "system": "Other."}, "a system message that differ"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"chat_template_kwargs": [1]}, "must be an object"),
        ({"tools": [1]}, "must be a list of objects"),
        ({"messages": None, "instruction": "a", "output": "b", "history": ["c"]}, "'history' must list pairs"),
        ({"messages": [{"role": "user", "content": "a", "name": json.loads(nested(600))}]}, "nested more deeply"),
        ({"tools": nested(600)}, "nested more deeply"),
        ({"tools": nested(100_000)}, "must be a list"),
    ],
)
def test_mistakes_are_named_with_their_line(fields, message, tmp_path):
    with pytest.raises(UsageError, match=f"line 1.*{message}"):
        read(tmp_path / "a.jsonl", [{"messages": turns("a", "b")} | fields])


def test_without_a_template_a_completion_follows_its_prompt_as_in_a_document(tmp_path):
    pytest.importorskip("jinja2")
    path = write(tmp_path / "a.jsonl", [{"prompt": "of the", "completion": " people"}])
    keys = {"val_path": write(tmp_path / "b.jsonl", [{"prompt": "to", "completion": " be"}]), "seq_len": 32}
    corpus = load_corpus(path, 0, tokenizer=str(FIXTURES / "llama"), **keys)
    tokens, tokenizer = np.asarray(corpus.train), read_tokenizer(corpus.tokenizer_file)
    assert roles.ids_of(tokens[tokens != roles.PADDING]).tolist() == [*tokenizer.encode("of the people").ids, 3]
    assert (scored_runs(tokens, tokenizer), corpus.chats.end_tokens) == (["people<|stop|>"], [3])
    assert scored_runs(np.asarray(load_corpus(path, 0, **keys).train), None) == [" people\n$"]


def test_version_3_keeps_its_tokens_beside_version_4_in_one_cache(tmp_path):
    pytest.importorskip("jinja2")
    template = yaml.safe_load((FIXTURES / "chats_v3/config.yaml").read_text())["data"]["chat_template"]
    keys = {"tokenizer": str(FIXTURES / "llama"), "chat_template": template, "seq_len": 48}
    new, old = (load_corpus(str(FIXTURES / "chats.jsonl"), 0.2, version=version, **keys) for version in (4, 3))
    assert old.hashes == json.loads((FIXTURES / "chats_v3/run.json").read_text())["data"] != new.hashes
    write(tmp_path / "a.jsonl", [{"messages": turns(f"{n}", "b")} for n in range(40)])
    write(tmp_path / "b.json", [{"instruction": "c", "output": "d"}])
    assert [load_corpus(str(tmp_path), 0.2, version=own, chat_template=PLAIN).files for own in (3, 4)] == [1, 2]
