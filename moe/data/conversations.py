"""Conversations in one form, from any usual shape of record and any usual way to write a message."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

from moe.errors import UsageError

MAX_MESSAGES = 2000  # Some templates look through all messages for each one.
MAX_DEPTH = 200  # Of lists and objects within each other.
REASONING = ("reasoning_content", "thinking", "reasoning")  # The names of one field. The first that is there counts.
ORIGINAL = "original_content"  # In a message whose content was null or an object, beside the text that stands for it.

Message = Mapping[str, Any]  # A role, its content as text, and whatever else a template reads.
Record = Mapping[str, object]

_LISTS = ("messages", "conversations", "conversation")
SHAPES = (*((name,) for name in _LISTS), ("prompt", "completion"), ("instruction", "output"))  # By precedence.
FIELDS = (
    *(name for shape in SHAPES for name in shape),
    *("input", "history", "system", "tools", "functions", "chat_template_kwargs"),
)

_LISTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")
_NO_OPTIONS = {"messages", "tools", "add_generation_prompt"}

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
_SHAREGPT = {"from": "role", "value": "content"}


class Conversation(NamedTuple):
    """Messages, with all else that a template is told.

    Attributes:
      given: So many messages are part of a prompt, and are not scored.
      options: Variables of the template, such as `enable_thinking`.
      is_plain: It was a text and its completion, which need no template.
    """

    messages: Sequence[Message]
    tools: Sequence[object] | None = None
    given: int = 0
    options: Mapping[str, object] | None = None
    is_plain: bool = False

    def stored(self) -> str:
        """Returns it as a line of JSON. Stored runs have hashes of these lines, so the form is fixed."""
        fields = self if self.options or self.is_plain else self[:3]
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def from_stored(cls, line: bytes) -> Self:
        return cls(*json.loads(line))


def check_depth(value: object, where: str) -> None:
    """Refuses a value so deeply nested that walking through it would exhaust the stack."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = {id(own): own for own in level if isinstance(own, Mapping | list | tuple)}
        if not containers:
            return
        level = [inner for own in containers.values() for inner in (own.values() if isinstance(own, Mapping) else own)]
    raise UsageError(f"{where} is nested more deeply than the limit of {MAX_DEPTH} levels.")


def check_text(value: object, where: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"{where} holds something that is no text: {error}.") from error


def parsed(value: object, where: str, kind: str = "a list") -> Any:
    """Returns the value that a string holds as JSON, as a table's cell does, and any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        found = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} must be {kind}, or one written as JSON, and is {value!r:.60}.") from error
    check_depth(found, where)
    return found


def objects(value: object, where: str) -> list[dict[str, Any]]:
    """Returns a list of tools or of calls. The list, or each entry, may be JSON, and a lone entry needs no list."""
    listed = parsed(value or [], where) or []
    entries = [parsed(own, where, "an object") for own in (listed if isinstance(listed, list | tuple) else [listed])]
    if not all(isinstance(own, dict) for own in entries):
        raise UsageError(f"{where} must be a list of objects, and is {value!r:.60}.")
    return entries


def function_of(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the part of a tool or a call that has its name, which may lie under `function`."""
    return entry["function"] if isinstance(entry.get("function"), Mapping) else entry


def _part_text(part: object) -> str | None:
    if isinstance(part, Mapping) and (part.keys() == {"text"} or str(part.get("type")).endswith("text")):
        part = part.get("text")
    return part if isinstance(part, str) else None


def _content(content: object, role: str, where: str) -> dict[str, object]:
    if content is None:
        return {"content": "", ORIGINAL: None}
    parts = content if isinstance(content, list) else [content]
    are_text_parts = bool(parts) and all(own == {"type": "text", "text": _part_text(own)} for own in parts)
    if role == "tool" and not isinstance(content, str) and not are_text_parts:
        check_text(content, where)
        return {"content": json.dumps(content, ensure_ascii=False), ORIGINAL: content}
    texts = [text for text in map(_part_text, parts) if text is not None]
    if len(texts) < len(parts):
        raise UsageError(f"{where}: a message's content must be text, and is {content!r:.60}.")
    return {"content": "".join(texts)}


def _is_trained_on(weight: object, where: str) -> bool:
    if weight not in (0, 1):
        raise UsageError(f"{where}: a message's weight must be 0 or 1, and is {weight!r:.60}.")
    return bool(weight)


def _checked(message: object, where: str) -> Message:
    named = dict(message) if isinstance(message, Mapping) else {}
    if named.get("role") is None:
        named = {_SHAREGPT.get(key, key): own for key, own in named.items() if own is not None or key == "value"}
    fields = {key: own for key, own in named.items() if own is not None and key != ORIGINAL}
    says_something = bool(fields.keys() & {"content", "tool_calls", "function_call", *REASONING})
    is_null = "content" in named or len(fields) == 1  # Arrow cannot tell a null field from an absent one.
    if not isinstance(fields.get("role"), str) or not (says_something or is_null):
        raise UsageError(f"{where}: each message needs a role and a content, and one is {message!r:.60}.")
    role = fields.pop("role")
    role = _ROLES.get(role.strip().lower(), role)
    if role == "function_call":  # ShareGPT has a call as a speaker, and the call as its text.
        role, fields["function_call"] = "assistant", fields.pop("content", None)
    calls = objects(fields.pop("tool_calls", None), f"{where}: 'tool_calls'")
    functions = objects(fields.pop("function_call", None), f"{where}: 'function_call'")
    if calls := calls + [{"type": "function", "function": own} for own in functions]:
        fields["tool_calls"] = calls
    if not all(isinstance(fields.get(name, ""), str) for name in REASONING):
        raise UsageError(f"{where}: a message's reasoning must be text, in {message!r:.60}.")
    if not _is_trained_on(fields.pop("weight", 1), where) or not says_something:
        fields |= {"weight": 0} if role == "assistant" else {}
    return {"role": role, **_content(fields.pop("content", None), role, where), **fields}


def check_count(messages: object, where: str) -> None:
    if not isinstance(messages, list | tuple) or len(messages) > MAX_MESSAGES:
        raise UsageError(f"{where} must have a list of at most {MAX_MESSAGES:,} messages, and has {messages!r:.60}.")


def checked_messages(given: Any, where: str) -> list[Message]:
    """Returns messages with the usual roles and with text for content, from any usual way to write them."""
    check_depth(given, where)
    check_count(given, where)
    checked = [_checked(message, where) for message in given]
    check_text(checked, where)
    return checked


def has_shape(names: Collection[str], shapes: Sequence[Sequence[str]]) -> bool:
    return any(all(field in names for field in shape) for shape in shapes)


def _spells_messages(value: object) -> bool:
    return isinstance(value, str) and bool(_LISTS_MESSAGES.match(value))


def _exchange(question: object, answer: object) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def past_answers(prompt: Sequence[Message]) -> int:
    """Returns how many of a prompt's messages it takes to hold all of its answers."""
    return max((turn for turn, own in enumerate(prompt, 1) if own["role"] == "assistant"), default=0)


def _of_completion(prompt: object, completion: object, where: str, in_table: bool) -> Conversation:
    """Reads a prompt and its completion. A string is text, unless it lists messages as a table's cell has to."""
    if _spells_messages(prompt) and (in_table or _spells_messages(completion)):
        prompt = parsed(prompt, where)
        completion = parsed(completion, where) if _spells_messages(completion) else completion
    asked, answered = (
        checked_messages(given if isinstance(given, list) else [message], where)
        for given, message in zip((prompt, completion), _exchange(prompt, completion), strict=True)
    )
    is_plain = isinstance(prompt, str) and isinstance(completion, str)
    return Conversation([*asked, *answered], given=past_answers(asked), is_plain=is_plain)


def _of_alpaca(record: Record, where: str) -> Conversation:
    parts = [record["instruction"], record.get("input") or ""]
    if not all(isinstance(part, str) for part in parts):
        raise UsageError(f"{where}: 'instruction' and 'input' must be text, and are {parts!r:.60}.")
    question = "\n\n".join(str(part) for part in parts if part)
    history = parsed(record.get("history") or [], f"{where}: 'history'")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UsageError(f"{where}: 'history' must list pairs of a question and its answer, and is {history!r:.60}.")
    pairs = [*history, (question, record["output"])]
    return Conversation(checked_messages([message for pair in pairs for message in _exchange(*pair)], where))


def _with_system(chat: Conversation, system: object, where: str) -> Conversation:
    (message,) = checked_messages([{"role": "system", "content": system}], where)
    own = next((first["content"] for first in chat.messages[:1] if first["role"] == "system"), None)
    if own and own.strip() != message["content"].strip():
        raise UsageError(f"{where} has a 'system' field and a system message that differ. Keep one.")
    if own is not None:
        return chat if own else chat._replace(messages=[message, *chat.messages[1:]])
    return chat._replace(messages=[message, *chat.messages], given=chat.given and chat.given + 1, is_plain=False)


def _options(value: object, where: str) -> Mapping[str, object]:
    options = parsed(value or {}, where, "an object") or {}
    if not isinstance(options, dict):
        raise UsageError(f"{where} must be an object, and is {value!r:.60}.")
    if taken := sorted(options.keys() & _NO_OPTIONS):
        raise UsageError(f"{where} cannot set {taken[0]!r}, which follows from the record.")
    return options


def of_record(record: Record, where: str, *, in_table: bool) -> Conversation | None:
    """Returns the record's conversation, or None if the fields that would hold it are null."""
    match next((shape for shape in SHAPES if all(record.get(name) is not None for name in shape)), None):
        case None:
            return None
        case ("prompt", _):
            chat = _of_completion(record["prompt"], record["completion"], where, in_table)
        case ("instruction", _):
            chat = _of_alpaca(record, where)
        case (name, *_):
            chat = Conversation(checked_messages(parsed(record[name], f"{where}: {name!r}"), where))
    if record.get("system"):
        chat = _with_system(chat, record["system"], where)
    tools = objects(record.get("tools"), f"{where}: 'tools'")
    functions = objects(record.get("functions"), f"{where}: 'functions'")
    tools += [{"type": "function", "function": own} for own in functions]
    options = _options(record.get("chat_template_kwargs"), f"{where}: 'chat_template_kwargs'")
    check_text([tools, options], where)
    return chat._replace(tools=tools or None, options=options or None, is_plain=chat.is_plain and not tools)
