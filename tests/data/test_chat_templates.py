"""Templates of every habit: all that a conversation says is shown, and each answer is scored up to its stop."""

import json
import tracemalloc

import pytest

from moe.data import roles
from moe.data.chats import ChatFormat
from moe.data.conversations import Conversation, of_record
from moe.data.special_tokens import SpecialTokens
from moe.data.template import ChatTemplate, find_template
from moe.data.tokenizer import train_bpe
from moe.errors import UsageError
from tests.data.test_chats import scored_runs, turns
from tests.training.small import FIXTURES

pytest.importorskip("jinja2")

END = 0  # The id of <|endoftext|>.
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
SPEAKERS = """{% for m in messages %}{{ {'user': '<user>', 'assistant': '<bot>', 'tool': '<result>'}[m.role] }}\
{{ m.content }}CALLS{% endfor %}{{ '<bot>' if add_generation_prompt }}""".replace("CALLS", CALLS)
TOOLS = [{"type": "function", "function": {"name": "lookup"}}]


def template(body="{{ m.content }}" + CALLS, closer="<shut>", of="messages", asks=""):
    each = f"{{% for m in {of} %}}<open>{{{{ m.role }}}}\n{body}{closer}{{% endfor %}}"
    return each + f"{{% if add_generation_prompt %}}<open>assistant\n{asks}{{% endif %}}"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments, content=None):
    return says("assistant", content, tool_calls=[{"function": {"name": "add", "arguments": arguments}}])


@pytest.fixture(scope="module")
def tokenizer():
    found = train_bpe([(FIXTURES / "corpus.txt").read_text()], 0, 300)
    found.add_special_tokens(["<open>", "<shut>", "<wait>", "<user>", "<bot>", "<result>"])
    found.add_tokens(["<think>", "</think>"])
    return found


class Shown:
    """What training makes of one record."""

    def __init__(self, tokenizer, source, messages, scores_all=False, **fields):
        given = source if isinstance(source, ChatTemplate) else ChatTemplate(source, {})
        form = ChatFormat(given, tokenizer, SpecialTokens(end=END))
        chat = of_record({"messages": messages, **fields}, "", in_table=False)
        tokens = form.marked(chat, scores_all=scores_all, limit=10**6)
        self.ids = roles.ids_of(tokens).tolist()
        self.text = tokenizer.decode(self.ids, skip_special_tokens=False)
        self.scored = scored_runs(tokens, tokenizer)
        self.stops = set(map(tokenizer.id_to_token, form.end_tokens))


def test_a_model_folder_gives_the_ids_of_transformers_also_once_saved(tokenizer, tmp_path):
    """With a template for tools, named and listed special tokens, options, null content and reasoning."""
    transformers = pytest.importorskip("transformers")
    default = "{{ mode }}{{ divider }}" + template("{{ m.reasoning_content }}|{{ m.thinking }}|{{ m.content }}", "ou")
    for_tools = "{{ tools | tojson }}" + template("{{ m.content | tojson if m.content is defined else '-' }}" + CALLS)
    config = {"chat_template": [{"name": "tool_use", "template": for_tools}, {"name": "default", "template": default}]}
    config |= {"extra_special_tokens": {"divider": "ou"}, "tokenizer_class": "PreTrainedTokenizerFast"}
    base, run = tmp_path / "base", tmp_path / "run"
    for folder in (base, run):
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    find_template(None, base, tokenizer, SpecialTokens()).save(run, [])
    with_call = [*turns("a"), call({"x": None}), says("tool", {"text": "b", "count": 7}), says("assistant", "c")]
    with_reasoning = [*turns("a"), says("assistant", "c", reasoning="hm")]
    for folder in (base, run):
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        ours = find_template(None, folder, tokenizer, SpecialTokens())
        found = Shown(tokenizer, ours, with_call, tools=TOOLS)
        assert found.ids == theirs.apply_chat_template(with_call, tools=TOOLS)["input_ids"]
        found = Shown(tokenizer, ours, with_reasoning, chat_template_kwargs={"mode": "quick"})
        assert found.ids == theirs.apply_chat_template(with_reasoning, mode="quick")["input_ids"]
        assert (found.scored, found.stops) == (["hm|hm|cou"], {"ou"})
    ChatTemplate(default, {}).save(run, [])
    assert not find_template(None, run, tokenizer, SpecialTokens()).for_tools


@pytest.mark.parametrize(
    "source",
    [
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(__html__=1) }}",
        "{% set own = namespace() %}{% set own._hidden = 1 %}",
    ],
)
def test_a_template_cannot_change_its_input_or_set_private_attributes(source):
    with pytest.raises(UsageError, match="cannot be rendered"):
        ChatTemplate(source, {}).render(turns("a"))
    usual = "{% set own = namespace(self=dict(a=1)) %}{% set own.b = dict.fromkeys('c') %}{{ own.self }}{{ own.b }}"
    assert ChatTemplate(usual, {}).render([]) == "{'a': 1}{'c': None}"


@pytest.mark.parametrize("arguments", [{"x": "<shut>"}, '{"x": "<shut>"}'], ids=["object", "string"])
@pytest.mark.parametrize(
    "printing", ["c.function.arguments | tojson", "'' + c.function.arguments"], ids=["wants objects", "wants strings"]
)
def test_arguments_and_results_are_written_as_json_once(tokenizer, arguments, printing):
    source = template("{{ '' + m.content }}" + CALLS.replace("c.function.arguments | tojson", printing))
    found = Shown(tokenizer, source, [*turns("a"), call(arguments), says("tool", {"text": "b", "count": 7})])
    assert found.scored == ['add({"x": "<shut>"})<shut>']
    assert found.text.endswith('tool\n{"text": "b", "count": 7}<shut>')
    assert found.ids.count(tokenizer.token_to_id("<shut>")) == 3


def test_arguments_that_were_json_never_become_python_and_escapes_spell_no_marker(tokenizer):
    found = Shown(
        tokenizer, template(CALLS.replace(" | tojson", "") + "{{ m.content }}"), [*turns("a"), call('{"x":1}')]
    )
    assert found.scored == ['add({"x":1})<shut>']
    found = Shown(tokenizer, template(), [*turns("a"), call('{"x": "\\u003cwait>"}')])
    assert "<wait>" in found.text
    assert tokenizer.token_to_id("<wait>") not in found.ids


def test_a_template_may_want_parts_or_skip_an_empty_system_message(tokenizer):
    messages = [says("system", ""), *turns("a", "b"), says("system", " "), *turns("c", "d")]
    in_parts = template("{% for part in m.content %}{{ part.text }}{% endfor %}")
    for source in (in_parts, template(), template(of="messages if m.content.strip()")):
        found = Shown(tokenizer, source, messages)
        assert found.scored == ["b<shut>", "d<shut>"]
        assert found.text.count("system") == (0 if "strip" in source else 2)


@pytest.mark.parametrize("opening", ["<think>", "<plan>", "now"])
def test_an_answer_is_scored_from_its_beginning_though_the_prompt_would_open_otherwise(tokenizer, opening):
    found = Shown(tokenizer, template(asks=opening), turns("a", "n = 5", "b", "<b>"))
    assert found.scored == ["n = 5<shut>", "<b><shut>"]


def test_neither_a_prompt_nor_an_answer_of_weight_zero_is_scored(tokenizer):
    bad, good = says("assistant", "bad", weight=0), says("assistant", "good", weight=1)
    messages = [*turns("a"), bad, *turns("b"), good, bad, good]
    assert Shown(tokenizer, template(), messages).scored == ["good<shut>"] * 2
    assert "bad" not in "".join(scored := Shown(tokenizer, template(), messages, scores_all=True).scored)
    assert "user\nb<shut>" in scored[1]
    assert Shown(tokenizer, template(), None, prompt=turns("a", "given"), completion=[good]).scored == ["good<shut>"]
    assert Shown(tokenizer, template(), turns("a", None, "b", "c")).scored == ["c<shut>"]


@pytest.mark.parametrize(
    ("source", "ends"),
    [
        (template(closer="{{ '<wait>' if m.tool_calls else '<shut>' }}"), ["<wait>", "<shut>", "<shut>"]),
        (template(closer="<wait><shut>\n"), ["<wait><shut>"] * 3),
        (template(closer="{{ '<wait>' if loop.last else '<shut>' }}"), ["<shut>", "<shut>", "<wait>"]),
        (template() + "<open>assistant<wait>", ["<shut>"] * 3),
        (SPEAKERS, ["<result>", "<user>", "<user>"]),
        (template(closer=";").replace("<open>", "#"), [";", ";", ";<|endoftext|>"]),
    ],
    ids=["calls apart", "two markers", "last apart", "always asks", "next speaker", "no markers"],
)
def test_each_turn_is_scored_up_to_its_end_and_every_such_marker_stops(tokenizer, source, ends):
    found = Shown(tokenizer, source, [*turns("a"), call({}), says("tool", "r"), *turns("", "b", "c", "d")[1:]])
    assert found.scored == [answer + end for answer, end in zip(["add({})", "b", "d"], ends, strict=True)]
    assert found.stops == {end[end.rindex("<") :] for end in ends if "<" in end}


def test_a_last_call_is_not_ended_by_the_users_marker_and_scoring_all_teaches_a_stop_too(tokenizer):
    assert Shown(tokenizer, SPEAKERS, [*turns("a"), call({})]).scored == ["add({})<|endoftext|>"]
    assert Shown(tokenizer, SPEAKERS, turns("a", "b"), scores_all=True).scored == ["a<bot>b<user>"]


WITHOUT_REASONING = template("{{ m.content.split('</think>')[-1] }}" + CALLS)


@pytest.mark.parametrize("scores_all", [False, True])
@pytest.mark.parametrize(
    ("source", "messages", "fields", "what"),
    [
        (template("{{ m.content }}"), [*turns("a"), call({})], {}, "a call of a tool"),
        (template().replace("c.function.arguments", "0"), [*turns("a"), call({"x": 1})], {}, "the arguments"),
        (
            template("{{ m.content if not m.tool_calls }}" + CALLS),
            [*turns("a"), call({}, "So.")],
            {},
            "the text beside",
        ),
        (
            template(of="messages if m.role != 'tool'"),
            [*turns("a"), call({}), says("tool", "r")],
            {},
            "a tool's result",
        ),
        (template(of="messages if m.role != 'system'"), turns("user", "b"), {"system": "user"}, "the system message"),
        (template(), turns("a", "b"), {"tools": TOOLS}, "the list of tools"),
        (WITHOUT_REASONING, turns("a", "<think>hm</think>b"), {}, "the reasoning of the last answer"),
        (template(), [*turns("a"), says("assistant", "b", thinking="hm")], {}, "the reasoning of the last answer"),
    ],
    ids=["call", "arguments", "text", "result", "system", "tools", "reasoning in the content", "reasoning apart"],
)
def test_what_a_template_leaves_out_is_named(tokenizer, source, messages, fields, what, scores_all):
    with pytest.raises(UsageError, match=f"leaves out {what}"):
        Shown(tokenizer, source, messages, scores_all, **fields)


def test_earlier_reasoning_may_go_and_a_prompt_keeps_its_system_message(tokenizer):
    messages = turns("a", "<think>hm</think>b", "c", "<think>\n</think>d")
    assert Shown(tokenizer, WITHOUT_REASONING, messages).scored == ["b<shut>", "d<shut>"]
    form = ChatFormat(ChatTemplate(template(of="messages if m.role != 'system'"), {}), tokenizer)
    with pytest.raises(UsageError, match="leaves out the system message"):
        form.prompt(Conversation([says("system", "s"), *turns("a")]))


@pytest.mark.parametrize("exchange", [turns("a", "b"), [call({}), says("tool", "r")]], ids=["questions", "calls"])
def test_the_work_grows_as_the_number_of_turns(tokenizer, exchange):
    rendered = []

    class Counting(ChatTemplate):
        def render(self, messages, **options):
            rendered[-1] += len(messages)
            return super().render(messages, **options)

    for count in (20, 200):
        rendered.append(0)
        assert len(Shown(tokenizer, Counting(template(), {}), turns("q") + exchange * count).scored) == count
    assert rendered[1] < 11 * rendered[0]


def test_a_huge_chat_is_left_out_without_being_tokenised_and_one_that_just_fits_is_kept(tokenizer):
    form, huge = ChatFormat(ChatTemplate(template(), {}), tokenizer), Conversation(turns("a", "qzj " * 500_000))
    tracemalloc.start()
    try:
        assert form.marked(huge, scores_all=False, limit=2048) is None
        assert tracemalloc.get_traced_memory()[1] < 30e6  # Its tokens with their places take ten times that.
    finally:
        tracemalloc.stop()
    long = Conversation(turns("a", "the people " * 13_000))
    length = len(form.marked(long, scores_all=False, limit=10**6))
    assert form.marked(long, scores_all=False, limit=length) is not None
    assert form.marked(long, scores_all=False, limit=length - 1) is None
