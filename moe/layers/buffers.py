"""How much room the experts and the exchange need. All of it follows from shapes and capacity."""

import math
from typing import NamedTuple

from moe.layers.loans import usable_guests

# A round's assignments over an even load. The room spares mild imbalance a second round.
ROUND_SLACK = 1.25
ROUND_SLACK_WITH_GUESTS = 1.125


class ReceiveBuffer(NamedTuple):
    """How many tokens a device's experts work on at once, and how many assignments those may bring."""

    tokens: int
    assignments: int


class Buffers(NamedTuple):
    """The most that one device can need. A token is one row for each device that holds any of its kept experts.

    Attributes:
      send: Rows to all peers, itself included.
      per_peer: Rows to any one of them.
      slots: Assignments of one row.
      receive: What a device works on in one round.
      rounds: How many of those the most uneven load takes.
      guests: Places for other devices' experts.
    """

    send: int
    per_peer: int
    slots: int
    receive: ReceiveBuffer
    rounds: int
    guests: int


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
    guests: int = 0,
    in_rounds: bool = False,
) -> Buffers:
    """Returns bounds that no routing within capacity can exceed, so that the exchange never loses a row.

    Args:
      batch: Sequences on one device. The devices of one expert axis hold consecutive parts of the batch.
      slots: Assignments per token.
      repeats: How often one token may be assigned to the same expert.
      pool: How many neighbouring experts share their slots. A device's experts may get all those of a pool that they
        are only a part of.
      in_rounds: Receives about an even load at a time, as a device with guests always does.
    """

    def assignments(sequences: int, experts: int) -> int:
        aligned = sequences % sequences_per_group == 0 or sequences_per_group % sequences == 0
        # A run of sequences that starts in the middle of a group can reach into one more.
        groups = -(-sequences // sequences_per_group) + (not aligned)
        pools = max((first + experts - 1) // pool - first // pool + 1 for first in range(0, num_experts, experts))
        return min(groups * pools * pool * capacity, sequences * seq * min(slots, experts * repeats))

    tokens, local = batch * seq, num_experts // peers
    guests = usable_guests(guests, num_experts, peers)
    made = assignments(batch, num_experts)  # Which is also an even load.
    most = assignments(batch * peers, local)  # Lending never adds to that of the busiest device.
    room = most
    if guests or in_rounds:
        room = min(most, math.ceil((ROUND_SLACK_WITH_GUESTS if guests else ROUND_SLACK) * made))
    return Buffers(
        send=min(made, tokens * min(slots, peers)),
        per_peer=min(made if guests else assignments(batch, local), tokens),
        slots=min(slots, (local + guests) * repeats),
        receive=ReceiveBuffer(min(room, peers * tokens), room),  # Every token that arrives brings an assignment.
        rounds=-(-most // room),
        guests=guests,
    )
