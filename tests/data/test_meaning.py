"""What begins and ends a document, which ids it gets, and which bytes it counts for."""

import json
import shutil

import numpy as np
import pytest
import tokenizers as library
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moe.data import documents, encoding, special_tokens
from moe.data import tokenizer as tokenizing
from moe.data.corpus import load_corpus
from moe.data.finding import find_files
from moe.data.readers import Reader
from moe.data.special_tokens import SpecialTokens
from moe.data.versions import RULES
from moe.errors import UsageError
from moe.hf.writing import write_special_tokens
from tests.training.small import FIXTURES

TEXT = (FIXTURES / "corpus.txt").read_text(encoding="utf-8").strip()
LLAMA = FIXTURES / "llama"  # It puts a space before each text. Its ids 1 to 3 are <s>, </s> and <|stop|>.


def across_words():
    """Some of its tokens hold a space in the middle, so not every gap is a place to cut."""
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.train_from_iterator([TEXT], library.trainers.BpeTrainer(vocab_size=200, show_progress=False))
    return tokenizer


TOKENIZERS = {
    "llama": tokenizing.read_tokenizer(LLAMA / "tokenizer.json"),
    "byte level": tokenizing.train_bpe([TEXT, "é€"], 0, 400),
    "across words": across_words(),
}


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(size=st.integers(8, 200), piece=st.integers(50, 4000), gap=st.sampled_from([" ", ",", "\n"]))
def test_a_long_document_gets_the_ids_of_the_whole_text(monkeypatch, name, size, piece, gap):
    monkeypatch.setattr(encoding, "_PASSAGE", size)
    tokenizer, text = TOKENIZERS[name], TEXT.replace(" ", gap)
    data = f"{text}\n".encode()
    pieces = [(data[first : first + piece], first + piece >= len(data)) for first in range(0, len(data), piece)]
    passages = list(encoding.passages(pieces * 2, tokenizer))
    found = [id_ for ids, _ in encoding.encode(tokenizer, SpecialTokens(1, 3), passages) for id_ in ids]
    assert found == [1, *tokenizer.encode(text, add_special_tokens=False).ids, 3] * 2
    assert len(passages) > 10


@pytest.mark.parametrize(("name", "texts"), [("llama", ["the people", "of"]), ("byte level", ["é€ 漢字😀", "a b"])])
@pytest.mark.parametrize("at_once", [1, 3, 1000])
def test_ids_count_for_the_bytes_of_their_text_and_one_for_each_end(monkeypatch, name, texts, at_once):
    monkeypatch.setattr(encoding, "_IDS_AT_ONCE", at_once)
    tokenizer, own = TOKENIZERS[name], SpecialTokens(1, 3) if name == "llama" else SpecialTokens(end=0)
    ids = [i for part, _ in encoding.encode(tokenizer, own, [encoding.Passage(t, True) for t in texts]) for i in part]
    assert encoding.count_bytes(tokenizer, own, np.array(ids)) == sum(len(text.encode()) + 1 for text in texts)


@pytest.mark.parametrize(
    ("files", "overrides", "want"),
    [
        ({"config.json": {"eos_token_id": [3, 2]}, "tokenizer_config.json": {"eos_token": "</s>"}}, (), (1, 3)),
        ({"config.json": {"eos_token_id": None}, "generation_config.json": {"eos_token_id": 3}}, (), (1, 3)),
        ({"tokenizer_config.json": {"eos_token": {"content": "<|stop|>"}}}, (), (1, 3)),
        ({"config.json": {"eos_token_id": 1}}, (), (None, 1)),
        ({"config.json": {"eos_token_id": 3}}, (None, "</s>"), (None, 2)),
        ({"run.json": {"documents": {"start_token": None, "end_token": 0}}}, (), (None, 0)),
        ({"run.json": {"format_version": 1}, "pretrained.json": {"eos_token_id": 3}}, (), (None, 2)),
        ({}, (), (1, 2)),
    ],
)
def test_markers_are_those_that_are_declared(tmp_path, capsys, files, overrides, want):
    TOKENIZERS["llama"].save(str(tmp_path / "tokenizer.json"))
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert special_tokens.of_tokenizer(str(tmp_path), *overrides) == want
    assert ("Nothing beside this tokenizer says" in capsys.readouterr().err) == (not files)


@pytest.mark.parametrize(("special", "end"), [(["<eos>"], "<eos>"), ([], None)])
def test_an_html_tag_ends_no_document(tmp_path, special, end):
    tokenizer = across_words()
    tokenizer.add_tokens(["</s>"])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert special_tokens.of_tokenizer(str(tmp_path)).end == (end and tokenizer.token_to_id(end))
    assert RULES[2].loader.special_tokens(str(tmp_path), "auto", "auto").end == tokenizer.token_to_id("</s>")


def test_a_hub_outage_is_not_taken_for_an_absent_file(tmp_path, monkeypatch):
    hub, errors = map(pytest.importorskip, ("huggingface_hub", "huggingface_hub.errors"))
    failure = errors.EntryNotFoundError

    def download(_, file, **__):
        if file != "tokenizer.json":
            raise failure("no")
        return shutil.copy(LLAMA / file, tmp_path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert special_tokens.of_tokenizer("owner/model") == (1, 2)
    failure = errors.LocalEntryNotFoundError
    with pytest.raises(UsageError, match=r"did not say whether owner/model has a config\.json"):
        special_tokens.of_tokenizer("owner/model")


@pytest.mark.parametrize("choice", ["<eos>", 96])
def test_a_marker_that_is_no_token(choice):
    with pytest.raises(UsageError, match=r"data\.end_token=.* is no token"):
        special_tokens.of_tokenizer(str(LLAMA), None, choice)


def test_text_and_its_token_file_are_the_same_documents_in_training_and_in_evaluation(tmp_path):
    tokenizer, letters = TOKENIZERS["llama"], FIXTURES / "letters/a.jsonl"
    texts = [json.loads(line)["text"] for line in letters.read_text().splitlines()]
    ids = [[1, *tokenizer.encode(text, add_special_tokens=False).ids, 3] for text in texts]
    np.concatenate(ids).astype("<u2").tofile(tmp_path / "a.bin")
    size, scored = sum(len(text.encode()) + 1 for text in texts), sum(map(len, ids)) - len(ids)
    for file in (letters, tmp_path / "a.bin"):
        held_out = load_corpus(
            str(FIXTURES / "corpus.txt"), 0.1, val_sets={"a": {"path": str(file)}}, tokenizer=str(LLAMA)
        ).val_sets["a"]
        assert (held_out.tokens.tolist(), held_out.text_bytes, held_out.scored) == (sum(ids, []), size, scored)  # noqa: RUF017
        (scratch := tmp_path / file.suffix[1:]).mkdir()
        found = documents.read_documents(
            find_files("", str(file), Reader()), Reader(), tokenizer, SpecialTokens(1, 3), scratch, None
        )
        assert (found.lengths.tolist(), found.before) == ([len(one) - 1 for one in ids], 1)
        assert (found.text_bytes, found.scored) == (size, scored)


def test_a_token_file_that_only_begins_its_documents(tmp_path, capsys):
    np.save(tmp_path / "a.npy", [1, 7, 8, 1, 9] * 4)
    load_corpus(str(tmp_path), 0.1, tokenizer=str(LLAMA))
    assert "data.end_token is 3, and the first 18 tokens of data.path hold none" in capsys.readouterr().err
    found = documents.read_documents(
        find_files("", str(tmp_path), Reader()), Reader(), None, SpecialTokens(1, 3), tmp_path, None
    )
    assert (found.lengths.tolist(), found.before) == ([2, 1] * 4, 1)


@pytest.mark.parametrize("start", [None, 1, 2])
def test_an_export_declares_the_runs_markers_and_its_tokenizer_adds_the_start(tmp_path, start):
    run = shutil.copytree(FIXTURES / "imported_v2", tmp_path / "run")
    (run / "run.json").write_text(json.dumps({"documents": {"start_token": start, "end_token": 3, "version": 2}}))
    (export := tmp_path / "export").mkdir()
    shutil.copy(run / "tokenizer.json", export)
    (export / "config.json").write_text(json.dumps(write_special_tokens(run, export, reads_bytes=False)))
    assert special_tokens.of_tokenizer(str(export)) == (start, 3)
    transformers = pytest.importorskip("transformers")
    ids = TOKENIZERS["llama"].encode("the people", add_special_tokens=False).ids
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(export)
    assert theirs("the people").input_ids == ([] if start is None else [start]) + ids
