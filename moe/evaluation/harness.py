"""Our models in EleutherAI's lm-evaluation-harness. Importing this needs the `eval` extra."""

import collections
import functools
import itertools
import json
import operator
import random
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from moe.data.conversations import Message
from moe.errors import UsageError, warn
from moe.evaluation import likelihood
from moe.model import generation, interface
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.runtime import processes
from moe.sources.opening import OpenedModel

_MAX_GEN_TOKS = 256  # The harness's own default.


def _drawn_seed() -> int:
    """Returns a seed that depends on each generator that the harness seeds, and is the same in all processes."""
    draws = [random.getrandbits(32), int(np.random.randint(2**32, dtype=np.uint32))]
    if torch := sys.modules.get("torch"):
        draws.append(int(torch.randint(2**32, ())))
    return processes.gather(zlib.crc32(repr(draws).encode()))[0]


class HarnessModel(TemplateLM):
    """Answers requests as the harness's `hf` back end does, at one capacity."""

    def __init__(self, opened: OpenedModel, model: Model, capacity: Capacity, max_length: int, batch_size: int) -> None:
        super().__init__()
        self.max_length = max_length
        self.batch_size = batch_size
        self._opened = opened
        self._text = opened.text
        self._capacity = capacity
        self._model = likelihood.for_requests(model, capacity)
        self._vocab_size = interface.vocab_size(model)
        self._warn_once = functools.cache(warn)

    @property
    def eot_token_id(self) -> int | None:
        return self._text.special_tokens.end

    @property
    def prefix_token_id(self) -> int:
        if self._text.empty_prompt is not None:
            return self._text.empty_prompt
        if self._text.before_a_document is None:
            raise UsageError(f"{self._opened.name} has no start token, so it cannot score a text without a context.")
        return self._text.before_a_document

    @property
    def tokenizer_name(self) -> str:
        return self._opened.name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._opened.chat_format.template.source_for() if chat_template else None

    def apply_chat_template(self, chat_history: Sequence[Message], add_generation_prompt: bool = True) -> str:
        template = self._opened.chat_format.template
        render = template.render if add_generation_prompt else template.render_unfinished
        try:
            return render(chat_history)
        except UsageError:
            text = render([message for message in chat_history if message["role"] != "system"])
        self._warn_once("The chat template refuses a system message, so the task's is left out.")
        return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._text.ids(string) if add_special_tokens is False else self._text.prompt_ids(string)
        if ids and max(ids) >= self._vocab_size:
            raise UsageError(
                f"A task's text has the token id {max(ids)}, outside the vocabulary of {self._vocab_size}."
            )
        return ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Splits the ids so that a token which spans the join is scored. The harness would leave it unscored."""
        head, whole = self.tok_encode(context.rstrip()), self.tok_encode(context + continuation)
        shared = sum(itertools.takewhile(bool, map(operator.eq, head, whole)))
        if shared == len(whole):
            raise UsageError(f"The choice {continuation!r:.60} adds no token to its context, so it cannot be scored.")
        return whole[:shared], whole[shared:]

    def _likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Iterator[tuple[int, likelihood.Likelihood]]:
        requests = []
        for context, continuation in pairs:
            if len(continuation) > self.max_length:
                raise UsageError(
                    f"A continuation of {len(continuation)} tokens exceeds the length of {self.max_length}."
                )
            tokens = (context or [self.prefix_token_id]) + continuation
            requests.append(likelihood.Request(tokens[-self.max_length - 1 :], len(continuation)))
        with jax.set_mesh(self._opened.mesh):
            yield from likelihood.likelihoods(self._model, requests, self.batch_size)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        results = {}
        for index, result in self._likelihoods([(context, continuation) for _, context, continuation in requests]):
            results[index] = result.log_probability, result.is_greedy
            self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        totals, left = [0.0] * len(requests), collections.Counter(owners)
        for window, result in self._likelihoods(windows):
            index = owners[window]
            totals[index] += result.log_probability
            left[index] -= 1
            if not left[index]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, totals[index])
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        by_options = collections.defaultdict(list)
        for index, request in enumerate(requests):
            by_options[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts: dict[int, str] = {}
        for options, indices in by_options.items():
            for place, text in self._generate([requests[index].args[0] for index in indices], json.loads(options)):
                texts[indices[place]] = text
                self.cache_hook.add_partial("generate_until", requests[indices[place]].args, text)
        return [texts[index] for index in range(len(requests))]

    def _generate(self, contexts: Sequence[str], given: dict[str, Any]) -> Iterator[tuple[int, str]]:
        options = dict(normalize_gen_kwargs(given, _MAX_GEN_TOKS))
        stops, count = [stop for stop in options.pop("until", None) or () if stop], options.pop("max_gen_toks")
        temperature = options.pop("temperature", 1.0)
        temperature = temperature if options.pop("do_sample", False) else 0
        top_k, top_p = options.pop("top_k", None), options.pop("top_p", None)
        penalty = options.pop("repetition_penalty", self._text.repetition_penalty)
        if options.get("num_beams") == 1:
            del options["num_beams"]
        if options:
            raise UsageError(f"A task asks for {min(options)} in its generation_kwargs, which is not supported.")
        if count >= self.max_length:
            raise UsageError(
                f"A task asks for {count} new tokens, which leaves no context in a length of {self.max_length}. "
                "Raise --seq-len, or seq_len=."
            )

        def is_complete(new: list[int]) -> bool:
            text = self._decode(new, with_markers=True)  # A task may stop at one, such as <|im_end|>.
            return new[-1] in self._text.stop_tokens or any(stop in text for stop in stops)

        encoded = [(self.tok_encode(text) or [self.prefix_token_id])[count - self.max_length :] for text in contexts]
        prompts = [
            generation.Prompt(ids, len(ids) + count, is_complete)
            for ids in generation.checked_ids(encoded, self._vocab_size)
        ]
        drawable = self._text.drawable_ids or self._vocab_size
        sampling = generation.Sampling.checked(temperature, top_k, top_p, drawable, penalty)
        seed = _drawn_seed() if temperature else 0
        with jax.set_mesh(self._opened.mesh):
            model = generation.for_decoding(self._model, self._capacity)
            for index, new in generation.continuations(model, prompts, count, sampling, seed, self.batch_size):
                answer = self._decode(self._text.without_stop(new.tokens))
                yield index, functools.reduce(lambda text, stop: text.split(stop)[0], stops, answer)

    def _decode(self, ids: list[int], *, with_markers: bool = False) -> str:
        if self._text.tokenizer is None:
            return bytes(ids).decode(errors="replace")
        return self._text.tokenizer.decode(ids, skip_special_tokens=not with_markers)
