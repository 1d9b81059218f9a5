"""`moe.generate`: from lists of token ids to their continuations."""

from collections.abc import Collection, Sequence

from moe.doctor.verification import verify_kernels
from moe.errors import UsageError, check_counts
from moe.model import interface
from moe.model.generation import Prompt, Sampling, checked_ids, continuations, for_decoding
from moe.model.interface import Model
from moe.routing.capacity import Capacity

MAX_GROUP_LENGTH = 1 << 22


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float = 1.0,
    stop_tokens: Collection[int] = (),
    vocab_size: int | None = None,
    seed: int = 0,
    batch_size: int = 16,
    capacity_factor: Capacity = None,
    group_length: int | None = None,
) -> list[list[int]]:
    """The new tokens for each prompt, in order, from the model on the current mesh.

    A prompt's draws follow from `seed` and its index, whatever the batch size and the mesh.

    Args:
      temperature: 0 always takes the likeliest token.
      top_p: Draws among the fewest likeliest tokens whose probabilities reach it, after `top_k`.
      repetition_penalty: Lowers the logits of the tokens in the prompt and the continuation, as `transformers` does.
      stop_tokens: A continuation ends with the first of these.
      vocab_size: Draws only ids below it, for a model with more ids than its tokenizer.
      batch_size: Prompts at a time, rounded up to a multiple of the devices that split the batch.
      capacity_factor: One for all MoE layers or a list of one for each, under a causal rule. `None` is dropless.
      group_length: With a capacity, so many tokens of a sequence share the slots, as in a forward pass of that length.
        The tokens after them begin a new group.

    Returns:
      A list of ids for each prompt, without the prompt itself and with any stop token.

    Example:
      (new,) = moe.generate(model, [list(b"Fellow citizens")], max_new_tokens=8, temperature=0)
    """
    interface.check_model(model)
    ids_in_all = interface.vocab_size(model)
    vocab_size = ids_in_all if vocab_size is None else vocab_size
    sampling = Sampling.checked(temperature, top_k, top_p, vocab_size, repetition_penalty)
    check_counts(max_new_tokens=max_new_tokens, batch_size=batch_size)
    check_counts(group_length=1 if group_length is None else group_length)
    check_counts(0, seed=seed)
    if seed >= 2**32 or (group_length or 0) > MAX_GROUP_LENGTH:
        raise UsageError(f"seed must be below 2**32 and group_length at most {MAX_GROUP_LENGTH:,}.")
    if capacity_factor is not None and group_length is None:
        raise UsageError("capacity_factor needs group_length, the number of tokens that share the slots.")
    if group_length is not None and capacity_factor is None:
        raise UsageError("group_length needs a capacity_factor. Without one, generation is dropless.")
    stops = [int(token) for token in stop_tokens]
    checked = [Prompt(ids, group_length or 1, lambda new: new[-1] in stops) for ids in checked_ids(prompts, ids_in_all)]
    model = for_decoding(model, capacity_factor)
    verify_kernels(model)
    return [new for _, new in sorted(continuations(model, checked, max_new_tokens, sampling, seed, batch_size))]
