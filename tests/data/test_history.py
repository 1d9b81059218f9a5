"""A run evaluates on nothing that a run before it has trained on."""

import json
import re

import numpy as np
import pytest

from moe.data import history, splits, store
from moe.data.corpus import load_corpus
from moe.errors import UsageError
from tests.data.test_splits import write

AS_TEXT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def marks(tokens):
    """The numbers in angle brackets, of which a test's text has each once."""
    return set(re.findall(rb"<\d+>", bytes((np.asarray(tokens[np.arange(len(tokens))]) & 255).astype(np.uint8))))


def marked(first, count):
    return " ".join(f"<{number}>" for number in range(first, first + count))


def books(folder, count=12):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"{number:02}.txt").write_text(marked(10_000 * number, 300 + 500 * (number % 3)))
    return folder


@pytest.mark.parametrize("seed", range(12))
def test_no_generation_evaluates_on_what_one_before_it_trained_on(tmp_path, monkeypatch, seed):
    """Each takes other files, limits and fractions, and meanwhile the files grow and are cut short."""
    monkeypatch.setattr(splits, "LONG", 9000)
    monkeypatch.setattr(splits, "OPENING", 1000)
    monkeypatch.setattr(store, "PIECE", 1500)
    monkeypatch.setattr("moe.files._CHUNK", 1500)
    random, files = np.random.default_rng(seed), sorted(books(tmp_path / "books").iterdir())
    trained, histories, evaluations = set(), [], 0
    for generation in range(6):
        some = random.choice(files, random.choice([1, 2, 6, 12]), replace=False)
        text = some[0].read_text()
        some[0].write_text(text[:1500] if random.random() < 0.3 else f"{text} {marked(10**6 * (generation + 1), 99)}")
        keys = {"max_tokens": random.choice([None, 400, 2000]), "version": random.choice([2, 3, 4, 4])}
        try:
            corpus = load_corpus(
                list(map(str, some)), random.choice([0.02, 0.3]), trained_before=history.merged(histories), **keys
            )
        except UsageError as error:
            assert "has trained on all that could be held out" in str(error)
            continue
        trained |= marks(corpus.train)
        histories.append(corpus.history)
        evaluations += bool(marks(corpus.held_out.tokens))
        assert not marks(corpus.held_out.tokens) & trained
    assert evaluations


def test_the_same_data_is_split_as_before_and_not_read_again(tmp_path, capsys):
    licence = "x" * 2 * splits.OPENING
    path = write(tmp_path / "a.jsonl", [f"{licence} {number}" for number in range(100)])
    first = load_corpus(path, 0.1)
    second = load_corpus(path, 0.1, trained_before=first.history)
    assert second.held_out.tokens.filename == first.held_out.tokens.filename
    assert "earlier run" not in capsys.readouterr().err
    others = write(tmp_path / "b.jsonl", [f"{licence} {number}" for number in range(100, 200)])
    assert load_corpus(others, 0.1, trained_before=first.history).hashes == load_corpus(others, 0.1).hashes


def test_an_opening_that_a_held_out_file_shares_identifies_nothing(tmp_path):
    train, val = (write(tmp_path / f"{name}.jsonl", ["x" * 2 * splits.OPENING + name]) for name in "ab")
    first = load_corpus(train, 0.1, val_path=val)
    assert load_corpus(train, 0.1, val_path=val, trained_before=first.history).hashes == first.hashes


def test_what_was_trained_on_is_trained_on_again_and_a_new_document_takes_its_place(tmp_path, capsys):
    old = load_corpus(write(tmp_path / "old.jsonl", range(100)), 0.1, val_path=write(tmp_path / "val.jsonl", ["val"]))
    corpus = load_corpus(write(tmp_path / "new.jsonl", [*range(100), "new"]), 0.1, trained_before=old.history)
    assert (bytes(corpus.held_out.tokens), bytes(corpus.train)) == (b"new\n", bytes(old.train))
    assert re.search(r"an earlier run has trained on \d+ documents that this one", capsys.readouterr().err)


@pytest.mark.parametrize("key", ["val_path", "val_sets"])
def test_named_files_lose_what_was_trained_on_and_are_refused_if_that_is_all(tmp_path, key):
    old = load_corpus(write(tmp_path / "old.jsonl", range(9)), 0.1, val_path=write(tmp_path / "val.jsonl", ["val"]))

    def held_out(texts):
        path = write(tmp_path / "held.jsonl", texts)
        keys = {key: path if key == "val_path" else {"own": {"path": path}}}
        corpus = load_corpus(write(tmp_path / "new.jsonl", range(100, 200)), 0.1, trained_before=old.history, **keys)
        return bytes(corpus.val_sets.get("own", corpus.held_out).tokens)

    assert held_out([3, "val", 4, "new"]) == b"val\nnew\n"
    with pytest.raises(UsageError, match=rf"data\.{key}.*has trained on all that could be held out"):
        held_out([3, 4])


def test_token_files_are_recognised_whatever_their_width(tmp_path):
    documents = np.array([[n, n, 0] for n in range(1, 200)])
    np.save(tmp_path / "narrow.npy", documents.astype(np.uint16))
    np.save(tmp_path / "wide.npy", documents)
    first = load_corpus(str(tmp_path / "narrow.npy"), 0.05, end_token=0)
    second = load_corpus(str(tmp_path / "wide.npy"), 0.5, end_token=0, trained_before=first.history)
    assert second.held_out.tokens.tolist() == first.held_out.tokens.tolist()


def test_a_damaged_history_is_named(tmp_path):
    (damaged := tmp_path / "trained_on.npy").write_bytes(b"cut")
    with pytest.raises(UsageError, match=r"trained_on\.npy is damaged"):
        load_corpus(write(tmp_path / "a.jsonl", range(100)), 0.1, trained_before=damaged)


def chats(path, records, **keys):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return load_corpus(str(path), keys.pop("fraction", 0.1), chat_template=AS_TEXT, seq_len=128, **keys)


def dialogue(number, length, **fields):
    roles = ("user", "assistant") * 3
    return {
        "messages": [{"role": roles[turn], "content": f"<{10 * number + turn}>", **fields} for turn in range(length)]
    }


SAME_QUESTIONS = {
    "a record for each turn": [dialogue(number, length) for number in range(60) for length in (2, 4, 6)],
    "copies with an id": [dialogue(number, 2, id=copy) for number in range(60) for copy in range(3)],
    "other answers": [
        {"prompt": f"<{n}>{' ' * len(word)}", "completion": word} for n in range(60) for word in ("a", "an")
    ],
    "another system message": [
        {"messages": [{"role": "system", "content": rule}, *dialogue(number, 2)["messages"]]}
        for number in range(60)
        for rule in "ab"
    ],
}


@pytest.mark.parametrize("name", SAME_QUESTIONS)
def test_conversations_with_one_first_question_lie_on_one_side(tmp_path, name):
    corpus = chats(tmp_path / "a.jsonl", SAME_QUESTIONS[name])
    assert marks(corpus.held_out.tokens)
    assert not marks(corpus.held_out.tokens) & marks(corpus.train)
    released = chats(tmp_path / "a.jsonl", SAME_QUESTIONS[name], version=3)
    assert marks(released.held_out.tokens) & marks(released.train)


def test_a_question_that_an_earlier_run_trained_on_is_not_held_out_with_another_answer(tmp_path):
    first = chats(tmp_path / "a.jsonl", [dialogue(number, 2) for number in range(60)], version=3)
    longer = [dialogue(number, 4) for number in range(90)]
    second = chats(tmp_path / "b.jsonl", longer, fraction=0.5, trained_before=first.history)
    assert marks(second.held_out.tokens)
    assert not marks(second.held_out.tokens) & marks(first.train)


def test_conversations_that_all_begin_alike_are_refused_with_the_cause(tmp_path):
    with pytest.raises(UsageError, match="begin with the same question"):
        chats(tmp_path / "a.jsonl", [{"prompt": "Go on.", "completion": str(number)} for number in range(9)])


def test_a_small_set_whose_held_out_chat_is_too_long_holds_out_its_shortest_too(tmp_path):
    records = [{"prompt": f"<{number}>", "completion": "a" * (20 - number)} for number in range(9)]
    (chosen,) = marks(chats(tmp_path / "a.jsonl", records, fraction=0.001).held_out.tokens)
    records[int(chosen[1:-1])]["completion"] *= 99
    corpus = chats(tmp_path / "a.jsonl", [*records, dialogue(9, 1)], fraction=0.001)
    assert marks(corpus.held_out.tokens) == {b"<8>" if chosen != b"<8>" else b"<7>"}
    assert len(marks(corpus.train)) == 7
