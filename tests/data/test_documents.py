import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moe.data.documents import Documents, batches


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_every_token_is_a_target_once_and_follows_its_input(tmp_path, lengths, seq_len, batch_size, has_start):
    tokens, firsts = np.arange(1, sum(lengths) + 1), 1 + np.cumsum([0, *lengths[:-1]])
    tokens.astype("<u4").tofile(tmp_path / "a.bin")
    documents = Documents(tmp_path / "a.bin", "<u4", np.array(lengths), 0 if has_start else None, None)
    pairs = []
    for rows in batches(documents, batch_size=batch_size, seq_len=seq_len):
        assert rows.tokens.shape == (batch_size, seq_len)
        real, segments = rows.mask, rows.mask if rows.segment_ids is None else rows.segment_ids
        assert (rows.extras["offsets"][real] == rows.targets[real] - 1).all()
        pairs += zip(rows.targets[real], rows.tokens[real], strict=True)
        continues = real[:, 1:] & (segments[:, 1:] == segments[:, :-1])
        assert (rows.tokens[:, 1:] == rows.targets[:, :-1])[continues].all()
    assert sorted(pairs) == [(t, 0 if t in firsts else t - 1) for t in tokens if has_start or t not in firsts]
