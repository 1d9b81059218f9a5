"""A model's chat template, rendered as `transformers` renders it."""

import dataclasses
import datetime
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from moe.buckets.mirror import local_path
from moe.data import tokenizer as tokenizing
from moe.data.conversations import Message
from moe.data.special_tokens import SpecialTokens
from moe.errors import UsageError, import_extra
from moe.files import read_json, read_text, write_json, write_text

if TYPE_CHECKING:
    from jinja2 import Environment, Template
    from tokenizers import Tokenizer

FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
_ALL_FILES = (*FILES, FOR_TOOLS)
_MAX_BYTES = 1 << 20
_TRAINING_TAGS = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")  # They only mark what is scored.
_EXTRA = ("extra_special_tokens", "model_specific_special_tokens", "additional_special_tokens")
_CUT = "THE_MODEL_GOES_ON_HERE"


def _json(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).is_file() else {}


class Refusal(UsageError):
    """The template itself says that it does not take the messages."""


def _refuse(message: str) -> NoReturn:
    raise Refusal(f"The chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Dict:
    """Stands for `dict`, whose unbound methods would change what the sandbox keeps immutable."""

    def __call__(self, /, *args: Any, **items: object) -> dict[object, object]:
        return dict(*args, **items)

    def fromkeys(self, keys: Iterable[object], value: object = None) -> dict[object, object]:
        return dict.fromkeys(keys, value)


def _check_attribute(name: object) -> None:
    if isinstance(name, str) and name.startswith("_"):
        raise ValueError(f"the attribute {name!r} of a namespace may not begin with an underscore")


@functools.cache
def _sandbox() -> "Environment":
    """Returns the environment that templates run in. They are code from elsewhere."""
    sandbox, utils = (import_extra(name, "A chat template") for name in ("jinja2.sandbox", "jinja2.utils"))

    class Namespace(utils.Namespace):  # type: ignore[name-defined]
        """Takes no private attribute, since Python and Jinja would call one such as `__html__` unchecked."""

        def __init__(self, /, *args: Any, **attributes: object) -> None:
            super().__init__()
            for name, value in dict(*args, **attributes).items():
                self[name] = value

        def __setitem__(self, name: str, value: object) -> None:
            _check_attribute(name)
            super().__setitem__(name, value)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "dict": _Dict(), "namespace": Namespace}
    return environment


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> "Template":
    return _sandbox().from_string(_TRAINING_TAGS.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source))


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """Jinja, with what it may print beside the messages.

    Attributes:
      source: Empty for a model that has no template.
      tokens: Such as `eos_token`, as they are spelled.
      day: None for the present.
      for_tools: The model's other source, for conversations with tools, if it has one.
      special: The tokens that the tokenizer's config calls special.
    """

    source: str
    tokens: Mapping[str, str]
    day: datetime.date | None = None
    for_tools: str = ""
    special: tuple[str, ...] = ()

    @property
    def is_dated(self) -> bool:
        return "strftime_now" in self.source + self.for_tools

    def source_for(self, tools: object = None) -> str:
        if not (source := (tools and self.for_tools) or self.source):
            raise UsageError(
                "The model has no chat template. Set data.chat_template to a Jinja file, or to a model that has one."
            )
        return str(source)

    @functools.cached_property
    def _variables(self) -> dict[str, object]:
        return {"strftime_now": (self.day or datetime.datetime.now()).strftime, "documents": None, **self.tokens}

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: object = None,
        options: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            return _compiled(self.source_for(tools)).render({**self._variables, **(options or {}), **given})
        except UsageError:
            raise
        except Exception as error:  # Its expressions raise what Python's do.
            raise UsageError(f"The chat template cannot be rendered: {error}.") from error

    def render_unfinished(
        self, messages: Sequence[Message], *, tools: object = None, options: Mapping[str, object] | None = None
    ) -> str:
        """Renders for the model to go on with the last message, so without whatever would close that."""
        *earlier, last = messages
        content, rest = last.get("content", ""), f"{_CUT} "
        longer = content + rest if isinstance(content, str) else [*content, {"type": "text", "text": rest}]
        marked = {**last, "content": longer}
        whole = self.render([*earlier, marked], tools=tools, options=options, add_generation_prompt=False)
        text, cut, closing = whole.rpartition(_CUT)
        if not cut:
            raise UsageError("The chat template leaves out the last message, so the model cannot go on with it.")
        is_trimmed = not closing.startswith(" ")
        return text.rstrip() if is_trimmed else text

    def save(self, folder: Path, end_tokens: Sequence[int]) -> None:
        """Writes it where `transformers` and `find_template` look. Generation stops at the `end_tokens`."""
        if end_tokens:
            options = _json(folder, "generation_config.json")
            write_json(folder / "generation_config.json", options | {"eos_token_id": list(end_tokens)})
        if self.source:
            write_text(folder / "chat_template.jinja", self.source)
        if self.for_tools:
            (folder / FOR_TOOLS).parent.mkdir(exist_ok=True)
            write_text(folder / FOR_TOOLS, self.for_tools)
        else:  # That of the model which the run began from would still be chosen for tools.
            (folder / FOR_TOOLS).unlink(missing_ok=True)
        config = _json(folder, "tokenizer_config.json")
        config.pop("chat_template", None)
        usual = {name: token for name, token in self.tokens.items() if name.endswith("_token")}
        extra = {name: token for name, token in self.tokens.items() if name not in usual}
        write_json(folder / "tokenizer_config.json", usual | ({_EXTRA[0]: extra} if extra else {}) | config)


def folder_of(name: str, files: Sequence[str] = _ALL_FILES) -> Path:
    """Returns the folder of a tokenizer or a model, with the files that a template is made from."""
    return tokenizing.folder_with(name, files)


def _sources_in(folder: Path | None) -> tuple[str, str]:
    """Returns the default template and that for tools. Files count before a config, as in `transformers`."""
    files = [folder / name for name in ("chat_template.jinja", FOR_TOOLS)] if folder else []
    default, for_tools = [read_text(file, _MAX_BYTES) if file.is_file() else "" for file in files] or ("", "")
    if default:
        return default, for_tools
    stated = _json(folder, "tokenizer_config.json").get("chat_template")
    stated = stated or _json(folder, "chat_template.json").get("chat_template")
    if isinstance(stated, list):
        stated = {str(own.get("name")): own.get("template") for own in reversed(stated) if isinstance(own, dict)}
    named = stated if isinstance(stated, dict) else {"default": stated}
    sources = {name: source for name, source in named.items() if isinstance(source, str)}
    return sources.get("default", ""), for_tools or sources.get("tool_use", "")


def find_sources(named: str | None, folder: Path | None, files: Sequence[str] = _ALL_FILES) -> tuple[str, str]:
    """Returns the default template and that for tools, from `data.chat_template` or else from `folder`."""
    if not named:
        return _sources_in(folder)
    if "{{" in named:
        return named, ""
    path = local_path(named)
    if os.path.isfile(path) and path.suffix != ".json":  # noqa: PTH113 (pathlib raises on a long name)
        sources = read_text(path, _MAX_BYTES), ""
    else:
        try:
            sources = _sources_in(folder_of(named, files))
        except UsageError as error:
            raise UsageError(f"data.chat_template={named!r:.80} is no file, no model and no Jinja. {error}") from error
    if not any(sources):
        raise UsageError(f"data.chat_template: {named} has no chat template.")
    return sources


def _spelled(tokens: Iterable[tuple[Any, object]]) -> dict[str, str]:
    found = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens}
    return {name: token for name, token in found.items() if isinstance(token, str)}


def _config_in(folder: Path | None) -> dict[str, Any]:
    return _json(folder, "special_tokens_map.json") | _json(folder, "tokenizer_config.json")


def named_tokens(folder: Path | None, tokenizer: "Tokenizer | None", special_tokens: SpecialTokens) -> dict[str, str]:
    """Returns the spelling of tokens such as `eos_token`, which a template may print."""
    if (config := _config_in(folder)) or tokenizer is None:
        return _spelled((name, token) for name, token in config.items() if name.endswith("_token"))
    ids = {"bos_token": special_tokens.start, "eos_token": special_tokens.end}
    return _spelled((name, tokenizer.id_to_token(id_)) for name, id_ in ids.items() if id_ is not None)


def find_template(
    named: str | None, folder: Path | None, tokenizer: "Tokenizer | None", special_tokens: SpecialTokens
) -> ChatTemplate:
    """Returns the template that `data.chat_template` has `named`, or else that in the tokenizer's `folder`."""
    source, for_tools = find_sources(named, folder)
    tokens = named_tokens(folder, tokenizer, special_tokens)
    special: set[str] = set()
    for extra in map(_config_in(folder).get, _EXTRA):
        if isinstance(extra, dict):
            tokens |= _spelled(extra.items())
        elif isinstance(extra, list):
            special |= set(_spelled(enumerate(extra)).values())
    return ChatTemplate(source, tokens, for_tools=for_tools, special=tuple(sorted({*special, *tokens.values()} - {""})))
