import huggingface_hub
import numpy as np
import pytest
from tokenizers import Tokenizer

from moe.data import encoding
from moe.data import tokenizer as tokenizing
from moe.data.corpus import load_corpus
from moe.errors import UsageError
from tests.training.small import FIXTURES

TEXT = (FIXTURES / "corpus.txt").read_text(encoding="utf-8").strip()


def test_a_trained_bpe_spells_the_text_and_never_sees_what_is_held_out(tmp_path):
    (tmp_path / "train.txt").write_text(TEXT)
    (tmp_path / "val.txt").write_text("zqzq " * 500 + "<|endoftext|> é", encoding="utf-8")
    data = load_corpus(str(tmp_path), 0.1, val_path=str(tmp_path / "val.txt"), tokenizer="bpe", bpe_size=400)
    tokenizer = Tokenizer.from_file(str(data.tokenizer_file))
    assert (data.vocab_size, data.held_out.text_bytes, tokenizer.token_to_id("zq")) == (400, 2517, None)
    assert len(data.train) < 0.6 * len(TEXT)
    assert tokenizer.decode(data.train.tolist(), skip_special_tokens=False) == TEXT + "<|endoftext|>"
    assert data.held_out.tokens.tolist().count(tokenizer.token_to_id("<|endoftext|>")) == 1


def test_a_tokenizer_file_gives_its_own_ids_whatever_the_passages(tmp_path, monkeypatch):
    tokenizer = tokenizing.train_bpe([TEXT], len(TEXT), 500)
    want = [*tokenizer.encode(TEXT).ids, 0]
    tokenizer.enable_truncation(8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(encoding, "_PASSAGE", 40)
    monkeypatch.setattr(encoding, "_BATCH", 500)
    (tmp_path / "val.txt").write_text("other")
    data = load_corpus(str(FIXTURES / "corpus.txt"), 0.1, val_path=str(tmp_path / "val.txt"), tokenizer=str(tmp_path))
    assert data.train.tolist() == want

    np.save(tmp_path / "ids.npy", want[:-1] * 2)
    assert load_corpus(str(tmp_path / "ids.npy"), 0.5, tokenizer=str(tmp_path)).held_out.text_bytes == len(
        TEXT.encode()
    )


def test_gpt2_from_the_hub(tmp_path, capsys):
    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json")
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    (tmp_path / "a.jsonl").write_text('{"text": "Hello world"}\n' * 2)
    data = load_corpus(str(tmp_path), 0.5, tokenizer="openai-community/gpt2", version=2)
    assert (data.train.tolist(), data.vocab_size) == ([15496, 995, 50256], 50257)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("missing.json", "does not exist"), (str(FIXTURES / "corpus.txt"), "is no tokenizer.json")]
)
def test_a_tokenizer_that_cannot_be_had(name, message):
    with pytest.raises(UsageError, match=message):
        load_corpus(str(FIXTURES / "corpus.txt"), 0.1, tokenizer=name)
