"""The shapes of record that hold a conversation."""

import re
from collections.abc import Collection, Mapping, Sequence

from moe.data.conversations import Conversation, Message, check_text, checked_messages, objects, parsed
from moe.errors import UsageError

_LISTS = ("messages", "conversations", "conversation")
SHAPES = (*((name,) for name in _LISTS), ("prompt", "completion"), ("instruction", "output"))  # By precedence.
FIELDS = (
    *(name for shape in SHAPES for name in shape),
    *("input", "history", "system", "tools", "functions", "chat_template_kwargs"),
)

_LISTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")
_NO_OPTIONS = {"messages", "tools", "add_generation_prompt"}

Record = Mapping[str, object]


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
    """A string is text, even if it is JSON. Only a table, or a file that was one, has to write its lists so."""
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
