from pathlib import Path

import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from moe.config.loading import load_config
from moe.config.models import model_factory
from moe.config.yaml_text import to_yaml
from moe.errors import UsageError
from moe.training.preflight import check_keys

CONFIGS = Path(__file__).parents[2] / "configs"


def test_the_defaults_equal_the_tiny_config():
    assert load_config(CONFIGS / "tiny.yaml") == load_config()
    assert load_config(CONFIGS / "one_gpu.yaml").run_dir == "runs/one_gpu"


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("tiny_*.yaml")), ids=lambda path: path.stem)
def test_the_small_example_configs_describe_a_model_and_its_training(path):
    check_keys(config := load_config(path))
    model = nnx.eval_shape(lambda: model_factory(config.model, allow_import=False)(nnx.Rngs(0)))
    assert len(model.moe_layers) == 2
    assert config != load_config(None, [f"run_dir={config.run_dir}"])


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("optimizer.learning_rate=3e-4", 0.0003),
        ("train.steps=1e3", 1000),
        ("train.steps=10_000", 10_000),
        ("train.steps=010", 10),
        ("train.profile_steps=[3,5]", (3, 5)),
        ("model.remat=True", True),
        ("model.moe=null", None),
        ("data.path=[a, b c]", ["a", "b c"]),
        ("data.path=[a]/*.txt", "[a]/*.txt"),
        *((f"model.moe.capacity_factor={word}", None) for word in ("none", "None", "null", "~")),
        *((f"run_dir={text}", text) for text in ("[a] b: c #1", "007", "${oc.env:HOME}", "a=b")),
    ],
)
def test_values_as_people_write_them(override, value):
    found = load_config(None, [override])
    for name in override.partition("=")[0].split("."):
        found = getattr(found, name)
    assert (found, type(found)) == (value, type(value))


def test_an_override_leaves_its_neighbours(tmp_path):
    (tmp_path / "a.yaml").write_bytes(
        "model:\r\n  moe:\r\ndata:\r\ntrain:\r\n  steps: 7\r\n\r\n  seq_len: 9\r\n".encode("utf-16")
    )
    config = load_config(tmp_path / "a.yaml", ["train.steps=8", "model.moe.router_options.noise=1e-2"])
    assert (config.train.steps, config.train.seq_len, config.model.moe.router_options) == (8, 9, {"noise": 0.01})


def test_only_null_makes_a_model_dense(tmp_path):
    (tmp_path / "a.yaml").write_text("model:\n  moe:\n    # top_k: 1\n")
    assert load_config(tmp_path / "a.yaml").model == load_config().model


@given(
    path=st.sampled_from(["None", "1e3", "true", "~", "no", "1_0", "2026-01-01"]) | st.text(min_size=1),
    rate=st.floats(1e-30, 1e30),
    factor=st.none() | st.floats(1e-9, 1e3),
)
def test_round_trip(tmp_path_factory, path, rate, factor):
    config = load_config(None, [f"optimizer.learning_rate={rate}", f"model.moe.capacity_factor={factor}"])
    config, file = config.model_copy(update={"run_dir": path}), tmp_path_factory.mktemp("config") / "a.yaml"
    file.write_text(to_yaml(config), encoding="utf-8")
    assert load_config(file) == config


BOMB = "a: &a [x,x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{b}: &{b} [{','.join([f'*{a}'] * 10)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 3", "Unknown key train.stpes. Did you mean train.steps"),
        ("steps: 3", "Did you mean train.steps"),
        ("train.steps: 3", "must be nested"),
        ("train: 3", "train must be a section"),
        ("train:\n  steps: 2.5", "train.steps is 2.5"),
        ("train:\n  steps: true", "train.steps is True"),
        ("model:\n  moe:\n    capacity_factor: 1,25", "line 3: model.moe.capacity_factor is '1,25'"),
        ("model:\n  moe:\n    capacity_factor: 0", "greater than 0.*null: dropless"),
        ("optimizer:\n  learning_rate: nan", "finite"),
        ("model:\n  moe:\n    capacity_factor:", "capacity_factor has no value"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("train:\n\tsteps: 3", "line 2: tabs"),
        ("seed:\xa01\ntrain: {}", "Line 1 has a no-break space"),
        ("- 1", "must hold keys and values"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
        ("seed: " + "[" * 5000, "nested more than"),
        ("seed: &a [*a]", "more than 10,000 values"),
        (BOMB, "more than 10,000 values"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_name_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=rf"a\.yaml.*{message}"):
        load_config(tmp_path / "a.yaml")
