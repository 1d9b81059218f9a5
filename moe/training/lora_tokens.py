"""The default of `model.lora.tokens`, which only the data can tell.

In a base model, the token that ends a turn often has the same vector as other unused ones. Under a frozen head it could
never become likelier than they are.
"""

from moe.config.schema import ResolvedConfig
from moe.data.corpus import Corpus
from moe.runs.folder import RunFolder


def _by_default(config: ResolvedConfig, tokens: list[int] | None) -> ResolvedConfig:
    lora = config.model.lora
    if not lora.rank or lora.tokens is not None:
        return config
    model = config.model.model_copy(update={"lora": lora.model_copy(update={"tokens": tokens})})
    return ResolvedConfig(config.model_copy(update={"model": model}))


def of_run(config: ResolvedConfig, run: RunFolder) -> ResolvedConfig:
    """Returns the config with the tokens of the run whose adapters it goes on with."""
    return _by_default(config, run.config().model.lora.tokens)


def of_corpus(config: ResolvedConfig, corpus: Corpus) -> ResolvedConfig:
    """Returns the config of a new run, with the tokens that end the turns of its chats."""
    return _by_default(config, corpus.chats.end_tokens if corpus.chats else None)
