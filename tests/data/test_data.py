import numpy as np
import pytest

from moe.data import corpus, sampler
from moe.errors import UsageError

TEXT = "Ünïcode, and a line.\nAnother line.\n" * 40


def test_the_default_corpus_is_split_by_document():
    data = corpus.load_corpus(None, 0.05)
    assert (data.documents, len(data.train), len(data.held_out)) == (249, 11_704_467, 481_533)


def test_documents_are_held_out_whole(tmp_path):
    for i in range(10):
        (tmp_path / f"{i}.{'TXT' if i % 2 else 'md'}").write_text(str(i) * 3)
    (tmp_path / "._0.txt").write_bytes(b"\0")
    (tmp_path / "runs/a/checkpoints/4").mkdir(parents=True)
    for name in ("_CHECKPOINT_METADATA", "commit_success.txt"):
        (tmp_path / "runs/a/checkpoints/4" / name).write_text("not prose")
    (tmp_path / "photo.jpg").write_bytes(b"\0")
    data = corpus.load_corpus(str(tmp_path), 0.2)
    assert bytes(data.held_out) == b"222\n777\n"
    assert bytes(data.train) == b"000\n111\n333\n444\n555\n666\n888\n999\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_one_file_however_saved_has_its_end_held_out(tmp_path, encoding, line_end):
    path = tmp_path / "mon texte [é].data"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    data = corpus.load_corpus(str(path), 0.1)
    assert (bytes(data.train), bytes(data.held_out)) == ((TEXT * 9).encode()[: 36 * 37], TEXT.encode()[36 * 37 :])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "holds no text"),
        (b"a\0b", "binary"),
        (b"fine\ncaf\xe9", "line 2: byte 0xe9"),
        (None, "does not exist"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=rf"a\.txt.*{message}"):
        corpus.load_corpus(str(tmp_path / "a.txt"), 0.1)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(corpus.MAX_BYTES + 1)
    for path in (tmp_path, tmp_path / "huge.txt"):
        with pytest.raises(UsageError, match="limit"):
            corpus.load_corpus(str(path), 0.1)


def test_each_epoch_visits_each_window_once_in_its_own_order():
    def starts(seed, steps):
        batches = [sampler.training_batch(np.arange(43), step, seed=seed, batch_size=4, seq_len=4) for step in steps]
        assert all((np.diff(batch) == 1).all() and batch.shape == (4, 5) for batch in batches)
        return np.concatenate(batches)[:, 0].tolist()

    order = starts(0, range(1, 6))
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(0, 40, 4))
    assert order[:10] != order[10:]
    assert starts(0, [4]) == order[12:16]
    assert starts(1, range(1, 6)) != order


@pytest.mark.parametrize(("max_tokens", "starts"), [(None, list(range(0, 40, 4))), (20, [0, 8, 16, 24, 32]), (1, [0])])
def test_evaluation_counts_each_window_once(max_tokens, starts):
    batches = sampler.evaluation_batches(np.arange(43), batch_size=4, seq_len=4, max_tokens=max_tokens)
    assert [start for windows, real in batches for start in windows[real, 0]] == starts


def test_prefetch_keeps_the_order():
    assert list(sampler.prefetch(lambda step: -step, range(1, 6))) == [-1, -2, -3, -4, -5]
