"""A run does not resume under other code, and an edit that changes nothing does not stop it."""

import platform
import sys

import pytest

from moe.config import own_code
from moe.errors import UsageError
from tests.training.small import train_small

MINE = '''
import dataclasses
import functools

import jax

import {name}_helper
from flax import nnx

SCALE = 1
SETTINGS = {{"power": (1, 2)}}
LOG = []
ACTIVATION = jax.nn.relu
tokens = 256

reversed_ = jax.custom_vjp(lambda x: x)
reversed_.defvjp(lambda x: (x, None), lambda _, grad: (grad * 5,))


def shifted(f):
    return functools.wraps(f)(lambda x: f(x) + 1)


class Base(nnx.Module):
    width = 8

    @property
    def size(self):
        return self.width + 1


class Net(Base):
    def __call__(self, x):
        return ACTIVATION(reversed_(x[1:]))


@jax.jit
def decorated(x):
    if x is None: pass
    return x * 2


def closure(factor):
    return lambda x: factor * x


@dataclasses.dataclass
class Options:
    shift: float


times = shifted(closure(3))
OPTIONS = Options(0.125)
STEPS_OF_THE_LOSS = {{"last": functools.partial(decorated, x=7)}}


def loss(model, batch, weight=0.5):
    """Says what it is."""
    import {name}_late

    LOG.append((OPTIONS.shift, STEPS_OF_THE_LOSS))
    losses, stats = model.token_losses(batch.tokens, batch.targets)  # A comment.
    value = decorated(times(losses.mean(axis=None))) * {name}_helper.gain() * {name}_late.GAIN
    return SCALE * value ** SETTINGS["power"][0], stats, {{}}


def unused():
    return 1


STEPS = 100
'''


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the user's files with one replacement, as a new process would find them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"edited": MINE.format(name="edited"), "edited_helper": "def gain():\n    return 1.0\n"}
    files["edited_late"] = "GAIN = 1.00\n"

    def forget():
        for name in files:
            sys.modules.pop(name, None)

    def write(old="", new=""):
        assert any(old in text for text in files.values())
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        forget()

    yield write
    forget()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("A comment.", "Another.\n\n", None),
        ("Says what it is.", "Says more.", None),
        ("None: pass", "None:\n        pass", None),  # Which compiles to other instructions.
        ("def unused():\n    return 1", "def unused():\n    return 2", None),
        ("STEPS = 100", "STEPS = 200", None),
        ("LOG = []", "LOG = [1]", None),
        ("SCALE * value", "SCALE + value", "edited.loss"),
        ("weight=0.5", "weight=0.25", "the defaults of edited.loss"),
        ("x[1:]", "x[:1]", "edited.Net.__call__"),
        ("axis=None", "where=None", "edited.loss"),
        ("jax.nn.relu", "jax.nn.gelu", "edited.ACTIVATION"),
        ("grad * 5", "grad * 6", "edited.reversed_.bwd"),
        ("f(x) + 1", "f(x) + 2", "edited.times"),
        ("tokens = 256", "tokens = 512", None),
        ("SCALE = 1", "SCALE = 100", "edited.SCALE"),
        ("(1, 2)", "(2, 2)", "edited.SETTINGS"),
        ("x * 2", "x * 3", "edited.STEPS_OF_THE_LOSS['last']"),
        ("closure(3)", "closure(4)", "edited.closure.<locals>.<lambda>.factor"),
        ("0.125", "0.5", "edited.OPTIONS.shift"),
        ("x=7", "x=8", "edited.STEPS_OF_THE_LOSS['last'].keywords"),
        ("return 1.0", "return 2.0", "edited_helper.gain"),
        ("GAIN = 1.00", "GAIN = 2", "edited_late.GAIN"),
        ("width = 8", "width = 9", "Base.width"),
        ("self.width + 1", "self.width - 1", "Base.size"),
        (
            "class Net(Base):\n",
            "class Net(Base):\n    def update_balance(self, stats):\n        pass\n\n",
            "edited.Net",
        ),
    ],
)
def test_only_what_a_part_reaches_counts_as_an_edit(edit, old, new, changed):
    def digests(*replacement):
        edit(*replacement)
        __import__("edited_late")
        return own_code.digests([("train.objective", "edited:loss"), ("model.architecture", "edited:Net")])

    before, after = digests(), digests(old, new)
    assert next((name for name in before if own_code.differ(before[name], after.get(name, ""))), None) == changed


def test_a_run_is_refused_under_an_edited_objective_and_loses_nothing(edit, tmp_path, monkeypatch, recwarn):
    keys = "train.objective=edited:loss", "model.moe=null"
    edit()
    rows = train_small(tmp_path / "run", *keys, "train.steps=2").metrics
    edit("GAIN = 1.00", "GAIN = 100")
    with pytest.raises(UsageError, match=r"edited_late\.GAIN has changed.*Undo the change.*branch_from="):
        train_small(tmp_path / "run", *keys, "train.steps=4")
    edit("A comment.", "Another.")
    assert train_small(tmp_path / "run", *keys, "train.steps=2").metrics == rows

    monkeypatch.setattr(platform, "python_version", lambda: "4.0")
    monkeypatch.setattr(own_code, "_instructions", lambda code: iter([("OTHER", None)]))
    train_small(tmp_path / "run", *keys, "train.steps=2")
    assert not [own for own in recwarn if "under Python" in str(own.message)]


def test_the_code_that_is_loaded_counts_and_not_its_file(edit, tmp_path):
    edit()
    before = own_code.digests([("train.objective", "edited:loss")])
    (tmp_path / "edited.py").write_text("# Not loaded again.")
    assert own_code.digests([("train.objective", "edited:loss")]) == before
