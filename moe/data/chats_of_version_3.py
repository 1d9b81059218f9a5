"""How `data.version` 3 reads a record and finds its answers. Stored runs resume on this, so its faults stay."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moe.data.chat_markers import SECRET, ChatMarkers
from moe.data.chat_records import Record, past_answers
from moe.data.conversations import Conversation, Message, check_count, check_text, parsed
from moe.data.turns import Closers, Render, Turn, TurnsNotFound
from moe.errors import UsageError

SHAPES = (("messages",), ("prompt", "completion"))
FIELDS = ("messages", "prompt", "completion", "tools")

_LISTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_ANCHOR = re.compile(rf"([be]){SECRET}x(\d+)x")  # Where a message's content begins or ends, and its number.
_PROBE = "Probe"


def _messages(given: Any, where: str) -> list[Message]:
    check_count(given, where)
    checked: list[Message] = []
    for message in given:
        fields = {key: own for key, own in message.items() if own is not None} if isinstance(message, Mapping) else {}
        if not isinstance(fields.get("role"), str) or not fields.keys() & {"content", "tool_calls"}:
            raise UsageError(f"{where}: each message needs a role and a content, and one is {message!r:.60}.")
        content = fields.get("content", "")
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise UsageError(f"{where}: a message's content must be text, and is {content!r:.60}.")
        checked.append({"role": fields["role"], "content": ""} | fields | {"content": "".join(map(str, texts))})
    return checked


def of_record(record: Record, where: str) -> Conversation | None:
    def turns(value: object, role: str) -> list[Message]:
        is_list = isinstance(value, list) or (isinstance(value, str) and _LISTS_MESSAGES.match(value))
        return _messages(parsed(value, where) if is_list else [{"role": role, "content": value}], where)

    tools = parsed(record.get("tools") or None, f"{where}: 'tools'") or None
    if record.get("messages") is not None:
        chat = Conversation(_messages(parsed(record["messages"], f"{where}: 'messages'"), where), tools)
    elif record.get("prompt") is not None and record.get("completion") is not None:
        prompt = turns(record["prompt"], "user")
        chat = Conversation([*prompt, *turns(record["completion"], "assistant")], tools, past_answers(prompt))
    else:
        return None
    check_text(chat, where)
    return chat


def closers(render: Render, markers: ChatMarkers) -> Closers:
    probe = [{"role": role, "content": _PROBE} for role in ("user", "assistant") * 2]
    *_, within, _, at_the_end = ["", "", *render(probe, False).split(_PROBE)]
    first = [next((own.id for own in markers.within(text)), None) for text in (within, at_the_end)]
    return Closers(within=first[0], last=first[1])


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _anchored(number: int, message: Message) -> Message:
    if message["role"] == "assistant":
        return message
    before, content, after = re.fullmatch(r"(\s*)(.*\S)?(\s*)", message["content"], re.DOTALL).groups("")  # type: ignore[union-attr]
    return {**message, "content": f"{before}b{SECRET}x{number}x{content}e{SECRET}x{number}x{after}"}


def turns(
    text: str, messages: Sequence[Message], given: int, render: Render, markers: ChatMarkers, ends: Closers
) -> Iterator[Turn]:
    anchored = list(itertools.starmap(_anchored, enumerate(messages)))
    with_anchors, places, removed = render(anchored, False), {}, 0
    for found in _ANCHOR.finditer(with_anchors):
        places[found[1], int(found[2])] = found.start() - removed
        removed += len(found[0])
    is_same = _ANCHOR.sub("", with_anchors) == text
    for is_turn, group in itertools.groupby(range(len(messages)), lambda n: messages[n]["role"] == "assistant"):
        numbers = list(group)
        first, past = numbers[0], numbers[-1] + 1
        if not is_turn or not first or past <= given:
            continue
        if not is_same or ("e", first - 1) not in places:
            raise TurnsNotFound
        begin = places["e", first - 1]
        later = [at for (_, number), at in places.items() if at > begin and number != first - 1]
        between = text[begin : min(later, default=None)]
        asking, closed = (
            render(anchored[:count], asks).rpartition(f"e{SECRET}x{first - 1}x")[2]
            for count, asks in ((first, True), (past, False))
        )
        start = _shared(asking, between)
        names = [markers.name(id_) for id_ in (ends.within, ends.last, markers.last_in(closed)) if id_ is not None]
        end = max((at + len(name) for name in names if (at := between.rfind(name, start)) >= 0), default=0)
        yield Turn(begin + start, begin + (end or _shared(closed, between)))
