"""Sums of routing decisions. Their size follows from the model, and not from the length of the text."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from moe.data.batch import Batch
from moe.files import writable_path, write_text
from moe.layers.moe import MoE

_RARE = 5  # A token that is seen less often is in no ranking.


class Choices(NamedTuple):
    """The routing of some tokens in every MoE layer. `asked` differs from `experts` after rerouting.

    A layer that has fewer slots than another is padded with some that are neither requested, kept nor null.
    """

    asked: Int[np.ndarray, "layers *tokens slots"]
    experts: Int[np.ndarray, "layers *tokens slots"]
    gates: Float[np.ndarray, "layers *tokens slots"]
    requested: Bool[np.ndarray, "layers *tokens slots"]
    kept: Bool[np.ndarray, "layers *tokens slots"]
    null: Bool[np.ndarray, "layers *tokens slots"]

    def at(self, *index: object) -> "Choices":
        return Choices(*(array[:, *index] for array in self))  # type: ignore[arg-type]

    def wanted(self, layer: int, experts: int) -> Bool[np.ndarray, "tokens experts"]:
        table = np.zeros((self.asked.shape[1], experts), bool)
        token, slot = np.nonzero(self.requested[layer])
        table[token, self.asked[layer, token, slot]] = True
        return table


class Excerpt(NamedTuple):
    """An unbroken passage. A character that takes several tokens is in the text of the last."""

    set: str
    tokens: list[str]
    choices: Choices
    ids: list[int]
    positions: list[int]  # In their windows.


class RankedToken(NamedTuple):
    text: str
    id: int
    share: float
    seen: int


class Inspection:
    """The routing counts that `moe.inspect` returns. A request is a choice of the router, before any drop.

    `plots.expert_load` and `plots.drops_by_position` take it in place of `Stats`. Like `Stats`, it has `kept`,
    `dropped` and the four counts by position.

    Attributes:
      sets: The names of the parts of the data.
      num_experts: `[layers]`. Each layer's number of experts. Smaller layers are padded with zeros in the other arrays.
      seen: `[vocab]`. How often each id was an input.
      requested_by_token: `[layers, vocab, experts]`. How often each id requested each expert.
      dropped_by_token: `[layers, vocab]`. How many assignments of each id were dropped.
      together: `[layers, experts, experts]`. How many tokens requested both experts.
      requested_by_set: `[sets, layers, experts]`. Each set's requests for each expert.
      null: `[layers]`. How often a null expert was chosen.
      unchosen: `[layers]`. The tokens that no expert chose, and that asked for none.
      agreement: For each earlier step of a run, `[layers]`: the share of the last step's requests that it made too.
      damaged_steps: The checkpoints that are left out of `agreement`, since they cannot be read.
      excerpts: The first tokens of each set, with their routing.
      spell: A function from an id to its text.

    Example:
      found = moe.inspect("runs/tiny", "README.md", capacity_factor=1.0)
      print(found.specialities(layer=0, expert=3), found.dropped.sum() / found.requested.sum())
    """

    def __init__(
        self,
        facts: dict[str, str],
        sets: Sequence[str],
        spell: Callable[[int], str],
        model_layers: Sequence[MoE],
        vocab_size: int,
        seq_len: int,
    ) -> None:
        def zeros(*sizes: int) -> Int[np.ndarray, "..."]:
            return np.zeros(sizes, np.int64)

        self.num_experts = np.array([layer.num_experts for layer in model_layers])
        self._slots = np.array([layer.slots_per_token for layer in model_layers])
        layers, experts = len(model_layers), int(self.num_experts.max())
        self.facts, self.sets, self.spell = facts, list(sets), spell
        self.seen = zeros(vocab_size)
        self.requested_by_token = zeros(layers, vocab_size, experts)
        self.dropped_by_token = zeros(layers, vocab_size)
        self.together = zeros(layers, experts, experts)
        self.requested_by_set = zeros(len(sets), layers, experts)
        self.kept, self.dropped = zeros(2, layers, experts)
        self.requested_by_position, self.dropped_by_position = zeros(2, layers, seq_len)
        self.tokens_by_position, self.tokens_dropped_by_position = zeros(2, layers, seq_len)
        self.null, self.unchosen = zeros(2, layers)
        self.agreement: dict[int, Float[np.ndarray, " layers"]] = {}
        self.damaged_steps: list[int] = []
        self.excerpts: list[Excerpt] = []

    @property
    def requested(self) -> Int[np.ndarray, "layers experts"]:
        """The requests for each expert, over all sets."""
        return self.requested_by_set.sum(0)

    def _add(self, set_number: int, batch: Batch, routed: Choices) -> None:
        is_real = np.asarray(batch.mask)
        is_dropped = routed.requested & ~routed.kept
        self.requested_by_position += routed.requested.sum((1, 3))
        self.dropped_by_position += is_dropped.sum((1, 3))
        self.tokens_by_position += is_real.sum(0)
        is_all_null = routed.null.sum(3) == self._slots[:, None, None]
        self.tokens_dropped_by_position += (is_real & ~routed.kept.any(3) & ~is_all_null).sum(1)

        ids, choices, is_dropped = batch.tokens[is_real], routed.at(is_real), is_dropped[:, is_real]
        layers, experts = self.dropped.shape
        np.add.at(self.seen, ids, 1)
        self.null += choices.null.sum((1, 2))
        self.unchosen += (~(choices.requested | choices.null).any(2)).sum(1)
        for layer in range(layers):
            wanted = choices.wanted(layer, experts)
            token, expert = np.nonzero(wanted)
            np.add.at(self.requested_by_token[layer], (ids[token], expert), 1)
            np.add.at(self.dropped_by_token[layer], ids, is_dropped[layer].sum(1))
            np.add.at(self.dropped[layer], choices.asked[layer][is_dropped[layer]], 1)
            np.add.at(self.kept[layer], choices.experts[layer][choices.kept[layer]], 1)
            self.requested_by_set[set_number, layer] += wanted.sum(0)
            self.together[layer] += (wanted.T.astype(float) @ wanted.astype(float)).astype(np.int64)

    def _ranked(self, ids: np.ndarray, part: np.ndarray, whole: np.ndarray, count: int) -> list[RankedToken]:
        """Returns the tokens of the highest shares. Of equal ones, the one seen more often comes first."""
        shares = part / np.maximum(whole, 1)
        best = np.argsort(-shares * self.seen[ids] / (self.seen[ids] + _RARE), kind="stable")[:count]
        return [
            RankedToken(self.spell(id_), id_, share, int(self.seen[id_]))
            for id_, share in zip(ids[best].tolist(), shares[best].tolist(), strict=True)
            if share
        ]

    def specialities(self, layer: int, expert: int, count: int = 10) -> list[RankedToken]:
        """Returns the tokens that most reliably request this expert, each with the share of its uses that do."""
        ids = np.flatnonzero(self.seen >= _RARE)
        return self._ranked(ids, self.requested_by_token[layer, ids, expert], self.seen[ids], count)

    def most_dropped(self, layer: int, count: int = 20) -> list[RankedToken]:
        """Returns the tokens that lose the largest share of their assignments."""
        ids = np.flatnonzero(self.seen >= _RARE)
        return self._ranked(ids, self.dropped_by_token[layer, ids], self.requested_by_token[layer, ids].sum(1), count)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the routing page of `moe inspect`, as one HTML file."""
        from moe.inspection import page  # Matplotlib takes a second.

        write_text(writable_path("path", path), page.render(self))
