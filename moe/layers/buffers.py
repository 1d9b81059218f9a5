"""How much room the experts and the exchange need. All of it follows from shapes and capacity."""

import math
from typing import NamedTuple

# A round's assignments over an even load. The room spares mild imbalance a second round.
ROUND_SLACK = 1.25


class Room(NamedTuple):
    """For the tokens that a device's experts work on at once, and for those tokens' assignments to them."""

    tokens: int
    assignments: int


class Buffers(NamedTuple):
    """The most that one device can need. A token is one row for each device that holds any of its kept experts.

    Attributes:
      send: Rows to all peers, itself included.
      per_peer: Rows to any one of them.
      slots: Assignments of one row.
    """

    send: int
    per_peer: int
    slots: int
    receive: Room
    round: Room

    def landing(self, transport: str | None) -> Room:
        """What a device receives into."""
        is_in_rounds = transport == "rounds" and self.round.assignments < self.receive.assignments
        return self.round if is_in_rounds else self.receive


def buffer_rows(
    *,
    batch: int,
    seq: int,
    sequences_per_group: int,
    capacity: int,
    num_experts: int,
    slots: int,
    repeats: int,
    peers: int,
    pool: int = 1,
) -> Buffers:
    """Bounds that no routing within capacity can exceed, so that the exchange never loses a row.

    Args:
      batch: Sequences on one device. The devices of one expert axis hold consecutive parts of the batch.
      slots: Assignments per token.
      repeats: How often one token may be assigned to the same expert.
      pool: How many neighbouring experts share their slots. A device's experts may get all those of a pool that they
        are only a part of.
    """

    def assignments(sequences: int, experts: int) -> int:
        aligned = sequences % sequences_per_group == 0 or sequences_per_group % sequences == 0
        # A run of sequences that starts in the middle of a group can reach into one more.
        groups = -(-sequences // sequences_per_group) + (not aligned)
        pools = max((first + experts - 1) // pool - first // pool + 1 for first in range(0, num_experts, experts))
        return min(groups * pools * pool * capacity, sequences * seq * min(slots, experts * repeats))

    def room(assignments: int) -> Room:
        # Every token that arrives brings an assignment.
        return Room(min(assignments, peers * tokens), assignments)

    tokens, local = batch * seq, num_experts // peers
    made = assignments(batch, num_experts)
    slots_per_row = min(slots, local * repeats)
    return Buffers(
        send=min(made, tokens * min(slots, peers)),
        per_peer=min(assignments(batch, local), tokens),
        slots=slots_per_row,
        receive=room(assignments(batch * peers, local)),
        # No row is split between rounds, so the fullest must fit.
        round=room(max(math.ceil(ROUND_SLACK * made), slots_per_row)),
    )
