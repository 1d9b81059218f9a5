"""What a run leaves at its end: the summary, and a sample of text."""

import math
import statistics
from pathlib import Path

import jax
import numpy as np

from moe import __version__
from moe.config.schema import Config
from moe.data.chats import END_OF_BYTES
from moe.data.dataset import Dataset
from moe.data.tokenizer import read_tokenizer
from moe.files import printable
from moe.layers.finding import set_capacity
from moe.model.cost import sizes
from moe.model.generation import Prompt, Sampling, can_generate, continuations, for_decoding
from moe.model.interface import Model
from moe.runs.folder import Row
from moe.training import budgets
from moe.training.building import Parts
from moe.training.loop import Loop
from moe.training.metrics import SPEEDS
from moe.training.start import Origin


def summarise(config: Config, parts: Parts, origin: Origin, loop: Loop) -> Row:
    data, cost, mesh = parts.data, loop.cost, loop.train_step.mesh
    summary: Row = {"step": loop.step, **(loop.held_out or loop.evaluate(is_last=True))}
    if rows := origin.folder.rows():
        summary |= {name: rows[-1][name] for name in ("loss", "drop_rate") if name in rows[-1]}
        # A branch has the trunk's rows too, and their speed may be another's.
        own = [row for row in rows if row["step"] > origin.branched_at] or rows
        speeds = [name for name in SPEEDS if all(name in row for row in own)]
        summary |= {name: statistics.median(row[name] for row in own) for name in speeds}
    read = budgets.examples_read(config, data, origin.ancestors, loop.step)
    tokens_read = {key: float(count * config.train.seq_len) for key, count in read.items()}
    if config.data.mix:
        by_source = {part.key.removeprefix("data.mix."): tokens_read[part.key] / part.tokens for part in data.sources}
        summary["epochs_by_source"] = by_source
    if data.corpus and data.corpus.chats and (tallies := data.corpus.chats.tallies):
        summary["chats"] = {key: {n: own[n] for n in ("kept", "too_long", "unscored")} for key, own in tallies.items()}
    tokens = origin.tokens_up_to(loop.step)
    return summary | {
        "skipped_steps": loop.health.skipped_up_to(loop.step),
        **loop.health.figures(),
        **loop.totals.figures(loop.step, tokens),
        "parameters": cost.parameters,
        "active_parameters": cost.active_parameters,
        "trained_parameters": cost.trained_parameters,
        **sizes(loop.model(), (loop.state.optimizer, loop.state.average)),
        "compiled_bytes": sum(loop.train_step.memory()),
        "tokens": tokens,
        "epochs": sum(tokens_read.values()) / data.tokens,
        "data": data.hashes | {"train": data.tokens, "held_out": data.held_out.tokens},
        "device": mesh.devices.flat[0].device_kind,
        "mesh": dict(mesh.shape),
        "kernels": parts.kernels(mesh.devices.flat[0].platform).in_use(),
        "versions": {"ragged-moe": __version__, "jax": jax.__version__},
    }


def sample(config: Config, data: Dataset, tokenizer_file: Path | None, model: Model) -> str | None:
    """Returns the model's answer in the first held-out chat, or its continuation of the first held-out text."""
    corpus, seq_len, count = data.corpus, config.train.seq_len, config.train.sample_tokens
    if not count or corpus is None or not corpus.held_out.text_bytes or not can_generate(model):
        return None
    set_capacity(model, None)
    model = for_decoding(model, None)
    sampling = Sampling(temperature=0.8, top_k=None, top_p=None, vocab_size=corpus.vocab_size)

    def continued(ids: list[int], count: int, round_: int, stops: list[int]) -> list[int]:
        prompt = Prompt(np.array(ids), 1, lambda new: new[-1] in stops)
        ((_, new),) = continuations(model, [prompt], count, sampling, config.seed + round_, batch_size=1)
        return new.tokens

    first = data.held_out.examples[0]
    if corpus.chats and "segment_ids" in first:
        ids = first["tokens"][: first["weights"].argmax()].tolist()
        ids += continued(ids, min(count, seq_len - len(ids)), 0, corpus.chats.end_tokens)
    else:
        # Half a sequence at a time, since the model knows no longer context, and so that every round has one shape.
        half = max(1, min(seq_len // 2, count))
        ids = first["tokens"][:half].tolist()
        for round_ in range(math.ceil(count / half)):
            ids += continued(ids[-half:], half, round_, [])
        ids = ids[: half + count]
    if tokenizer_file is None:
        return printable(bytes(ids).removesuffix(bytes([END_OF_BYTES])).decode(errors="replace"))
    return printable(read_tokenizer(tokenizer_file).decode(ids, skip_special_tokens=False))
