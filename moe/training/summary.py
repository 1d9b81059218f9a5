"""What a run leaves at its end: the summary, and a sample of text."""

import math
import statistics
from collections.abc import Callable

import jax
import numpy as np

from moe import __version__
from moe.data import roles
from moe.data.chats import END_OF_BYTES
from moe.data.tokenizer import read_tokenizer
from moe.files import printable
from moe.layers.finding import set_capacity
from moe.model import accounting
from moe.model.generation import Prompt, Sampling, can_generate, continuations, for_decoding
from moe.model.interface import Model
from moe.runs.folder import Row
from moe.training import epochs
from moe.training.loop import Loop
from moe.training.metrics import SPEEDS
from moe.training.setup import Setup

Continuing = Callable[[Prompt, int, int], list[int]]  # From a prompt, a count of tokens and a round.


def summarise(setup: Setup, loop: Loop) -> Row:
    corpus, cost = setup.corpus, setup.cost
    summary: Row = {"step": loop.step, **(loop.held_out or loop.evaluate(is_last=True))}
    if rows := setup.folder.rows():
        summary |= {name: rows[-1][name] for name in ("loss", "drop_rate") if name in rows[-1]}
        # A branch has the trunk's rows too, and their speed may be another's.
        own = [row for row in rows if row["step"] > setup.branched_at] or rows
        speeds = [name for name in SPEEDS if all(name in row for row in own)]
        summary |= {name: statistics.median(row[name] for row in own) for name in speeds}
    tokens = loop.step * setup.step_tokens
    if setup.config.data.mix:
        # A branch's steps count from the start of its trunk, whose mix may have been another.
        counts = epochs.by_source(setup.sources if setup.branched_at else corpus.sources, setup.config, loop.step)
        summary["epochs_by_source"] = {key.removeprefix("data.mix."): count for key, count in counts.items()}
    if corpus.chats is not None and corpus.trains_on_chats:
        names = "kept", "too_long", "unscored"
        summary["chats"] = {key: {name: own[name] for name in names} for key, own in corpus.chats.tallies.items()}
    return summary | {
        "skipped_steps": loop.skips.up_to(loop.step),
        **loop.totals.figures(loop.step),
        "parameters": cost.parameters,
        "active_parameters": cost.active_parameters,
        "trained_parameters": cost.trained_parameters,
        **accounting.sizes(loop.model(), loop.state.optimizer),
        "compiled_bytes": sum(setup.step.memory()),
        "tokens": tokens,
        "epochs": tokens / len(corpus.train),
        "data": corpus.hashes | {"train": len(corpus.train), "held_out": len(corpus.held_out.tokens)},
        "device": setup.mesh.devices.flat[0].device_kind,
        "mesh": dict(setup.mesh.shape),
        "kernels": setup.kernels().in_use(),
        "versions": {"ragged-moe": __version__, "jax": jax.__version__},
    }


def _continued_text(setup: Setup, continued: Continuing) -> list[int]:
    """Half a training sequence at a time, since the model knows no longer context."""
    train = setup.config.train
    half = max(1, min(train.seq_len // 2, train.sample_tokens))
    # Held-out text fills the first prompt, so that every round has one shape.
    ids = roles.ids_of(setup.corpus.held_out.tokens[np.arange(half)].astype(np.int32)).tolist()
    for round_ in range(math.ceil(train.sample_tokens / half)):
        ids += continued(Prompt(np.array(ids[-half:]), 1, lambda _: False), half, round_)
    return ids[: half + train.sample_tokens]


def _answer(setup: Setup, continued: Continuing, end_tokens: list[int]) -> list[int]:
    """In the first held-out conversation."""
    train = setup.config.train
    tokens = setup.corpus.held_out.tokens[np.arange(train.seq_len)]
    ids = roles.ids_of(tokens[: roles.is_scored(tokens).argmax()])
    count = min(train.sample_tokens, train.seq_len - len(ids))
    return ids.tolist() + continued(Prompt(ids, 1, lambda new: new[-1] in end_tokens), count, 0)


def sample(setup: Setup, model: Model) -> str | None:
    corpus = setup.corpus
    if not setup.config.train.sample_tokens or not corpus.held_out.text_bytes or not can_generate(model):
        return None
    set_capacity(model, None)
    model = for_decoding(model, None)
    sampling = Sampling(temperature=0.8, top_k=None, top_p=None, vocab_size=corpus.vocab_size)

    def continued(prompt: Prompt, count: int, round_: int) -> list[int]:
        ((_, new),) = continuations(model, [prompt], count, sampling, setup.config.seed + round_, batch_size=1)
        return new.tokens

    if corpus.chats and roles.roles_of(corpus.held_out.tokens[np.arange(1)]).any():
        ids = _answer(setup, continued, corpus.chats.end_tokens)
    else:
        ids = _continued_text(setup, continued)
    if (file := setup.folder.tokenizer_file) is None:
        return printable(bytes(ids).removesuffix(bytes([END_OF_BYTES])).decode(errors="replace"))
    return printable(read_tokenizer(file).decode(ids, skip_special_tokens=False))
