"""The one place where a config gets the keys that follow from others, from the tokenizer or from another run."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar, cast

from moe.config.capacity import after_trunk
from moe.config.keys import Policy
from moe.config.models import abstract_model
from moe.config.schema import Config, MoEConfig, ResolvedConfig, keys_with
from moe.data import special_tokens, tokenizer
from moe.errors import UsageError, warn
from moe.hf import hub
from moe.layers.finding import moe_layers
from moe.runs.folder import RunFolder
from moe.sources.dataset import OpenData, open_data
from moe.training import branch, budgets, inheritance
from moe.training.optimizer import with_muon_axes, with_one_decay

T = TypeVar("T")

_SPECIAL_TOKENS = ("start_token", "end_token")


def resolve(config: Config, trunk: tuple[Config, int] | None = None, open_data: OpenData = open_data) -> ResolvedConfig:
    """Fills a config in. It reads no weights, needs no mesh, and opens the data only for a key that follows from it.

    Args:
      trunk: The config and the last step of a trunk that is yet to be trained.
    """
    _check_one_length(config)
    config = _as_begun(config)
    if config.branch_from is not None:
        config = inheritance.from_trunk(config)
    elif config.init_from is not None:
        config = inheritance.from_source(config)
    continued = trunk[0] if trunk else _continued(config)
    config = with_muon_axes(config, continued)
    if trunk is not None:
        config = after_trunk(config, *trunk)
    config = _dense_if_it_is(_with_vocabulary(_with_special_tokens(with_one_decay(config))))
    config = _with_lora_tokens(config, continued, open_data)
    return ResolvedConfig(budgets.with_steps(config, trunk, open_data))


def _check_one_length(config: Config) -> None:
    given = [f"train.{name}" for name, value in config.train if name in config.train.model_fields_set and value]
    lengths = [key for key in given if key in keys_with(Policy.LENGTH)]
    if len(lengths) > 1:
        raise UsageError(f"{' and '.join(lengths)} each give the length of the run. Keep one.")


def _with_data_keys(config: Config, keys: Mapping[str, object]) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update=keys)})


def _as_begun(config: Config) -> Config:
    """Gives a run under way the data version, special tokens and checkpoint keys that it has, unless they are set."""
    if config.run_dir is None or not (folder := RunFolder(config.run_dir)).has_begun():
        return config
    before = folder.config()

    def as_before(section: str, *names: str) -> dict[str, object]:
        given = getattr(config, section).model_fields_set
        return {name: getattr(getattr(before, section), name) for name in names if name not in given}

    keys = {
        key: getattr(before.data, key) for key in _SPECIAL_TOKENS if getattr(config.data, key) == special_tokens.AUTO
    }
    checkpoint = config.checkpoint.model_copy(update=as_before("checkpoint", "keep", "keep_best"))
    config = config.model_copy(update={"checkpoint": checkpoint})
    return _with_data_keys(config, keys | as_before("data", "version", "cut"))


def _continued(config: Config) -> Config | None:
    """Returns the config of the run whose optimizer state this one goes on with, if any."""
    if config.run_dir is not None and (folder := RunFolder(config.run_dir)).has_begun():
        return folder.config()
    return branch.find_trunk(config).config if config.branch_from else None


@functools.cache
def _asked_once(ask: Callable[..., object], *arguments: Hashable) -> object:
    return ask(*arguments)


def _asked(ask: Callable[..., T], tokenizer_name: str | None, *arguments: Hashable) -> T:
    """Remembers what the hub answers, since a sweep resolves hundreds of configs. A local file is read anew."""
    if tokenizer_name and hub.is_hub_id(tokenizer_name):
        return cast(T, _asked_once(ask, tokenizer_name, *arguments))
    return ask(tokenizer_name, *arguments)


def _with_special_tokens(config: Config) -> Config:
    data = config.data
    found = _asked(data.rules.loader.special_tokens, data.tokenizer, data.start_token, data.end_token)
    return _with_data_keys(config, found.as_keys())


def _with_vocabulary(config: Config) -> Config:
    model, train = config.model, config.train
    if model.vocab_size is None:
        size = _asked(tokenizer.size_of, config.data.tokenizer, config.data.bpe_size)
        model = model.model_copy(update={"vocab_size": math.ceil(size / 128) * 128})  # Suits kernels and meshes.
    if train.document_end == "tokenizer":
        if config.data.end_token is None:
            raise UsageError("train.document_end=tokenizer, but there is no end token. Give an id, or data.end_token.")
        train = train.model_copy(update={"document_end": config.data.end_token})
    ids = {f"data.{key}": getattr(config.data, key) for key in _SPECIAL_TOKENS} | {
        "train.document_end": train.document_end
    }
    for key, id_ in ids.items():
        if isinstance(id_, int) and id_ >= (model.vocab_size or 0):
            raise UsageError(f"{key}={id_} is outside the vocabulary of {model.vocab_size}.")
    return config.model_copy(update={"model": model, "train": train})


def _dense_if_it_is(config: Config) -> Config:
    """Sets `model.moe` to null for an architecture that makes no MoE layer, so that no report gives it experts."""
    model = config.model
    if model.architecture is None or model.moe is None or moe_layers(abstract_model(model)):
        return config
    if model.moe != MoEConfig():
        warn(f"{model.architecture} makes no MoE layer, so the model.moe keys have no effect.")
    return config.model_copy(update={"model": model.model_copy(update={"moe": None})})


def _with_lora_tokens(config: Config, continued: Config | None, open_data: OpenData) -> Config:
    """Has LoRA train the head's vectors for the tokens that end a turn, unless the config names others.

    In a base model, such a token often has the same vector as other unused ones. Under a frozen head it could never
    become likelier than they are.
    """
    lora = config.model.lora
    if not lora.rank or lora.tokens is not None or not config.init_from:
        return config
    tokens = continued.model.lora.tokens if continued else None
    if continued is None and config.data.version > 3:  # Sweeps of earlier versions have stored runs without them.
        corpus = open_data(config).corpus
        tokens = corpus.chats.end_tokens if corpus and corpus.chats and corpus.trains_on_chats else None
    model = config.model.model_copy(update={"lora": lora.model_copy(update={"tokens": tokens})})
    return config.model_copy(update={"model": model})
