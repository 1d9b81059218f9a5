import dataclasses
import functools
import inspect
import json
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import nbclient
import nbformat
import numpy as np
import pytest
from flax import nnx

import moe
from moe import plots
from moe.config.schema import describe_keys
from moe.data.tokenizer import train_bpe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("experiments/*/README.md"), *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readme_example():
    names = {}
    exec(*python_blocks(ROOT / "README.md"), names)
    assert names["y"].shape == names["x"].shape
    assert 0 < names["stats"].drop_rate < 0.5
    assert names["routing"].kept.sum() == names["stats"].kept.sum()


def test_the_routing_examples(capsys):
    exec("\n".join(python_blocks(ROOT / "docs/routing.md")), {})
    assert capsys.readouterr().out.startswith("Causal: no earlier output moved.")


def test_the_examples_of_extending():
    names, tokens = {}, np.arange(16).reshape(2, 8)
    exec("\n".join(python_blocks(ROOT / "docs/extending.md")), names)
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2)
    logits, stats = names["Net"](16, 8, 2, moe=layer, rngs=nnx.Rngs(0))(tokens)
    assert (logits.shape, stats.kept.shape) == ((2, 8, 16), (2, 4))
    model = names["Capped"](16, 8, 1, 2, rngs=nnx.Rngs(0))
    _, _, values = names["with_small_states"](model, moe.Batch(tokens, tokens, np.ones((2, 8)), None))
    assert values["cross_entropy"] == pytest.approx(model.token_losses(tokens, tokens)[0].mean())


def test_the_readmes_mesh_takes_a_plain_embedding_beside_the_layer():
    with eval(re.search(r"`(jax.set_mesh.*?)`", (ROOT / "README.md").read_text())[1], {"jax": jax}):
        embed, layer = nnx.Embed(16, 8, rngs=nnx.Rngs(0)), moe.MoE(8, 8, 4, 2, rngs=nnx.Rngs(0))
        tokens = jax.device_put(np.zeros((8, 4), int), jax.P(("data", "expert")))
        grads = jax.eval_shape(jax.grad(lambda embed: layer(embed(tokens))[0].sum()), embed)
    assert grads.embedding.shape == (16, 8)


def test_the_callback_example():
    names, stops = {}, []
    exec(*python_blocks(ROOT / "docs/python.md"), names)
    callback = names["StopOnPlateau"](patience=2)
    for step, loss in enumerate([3, 2, 2.5, 1, 1, 1.5]):
        callback.on_evaluation(SimpleNamespace(metrics={"val_loss": loss}, stop=lambda step=step: stops.append(step)))
    assert stops == [5]


@pytest.mark.slow
def test_the_tutorial(monkeypatch, tmp_path):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.chdir(tmp_path)
    notebook = nbclient.execute(nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (4, 1)
    assert re.search("Causal.*\nNot causal", "".join(output.get("text", "") for output in outputs))


@pytest.mark.slow
def test_the_notebook_on_a_published_model_with_a_small_one(monkeypatch, tmp_path):
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2)
    moe.hf.save(moe.Transformer(300, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0)), tmp_path / "small")
    train_bpe(["the state of the union"], 0, 300).save(str(tmp_path / "small/tokenizer.json"))
    monkeypatch.delenv("MPLBACKEND")
    for name, value in {"MOE_MODEL": tmp_path / "small", "TMPDIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    notebook = nbclient.execute(nbformat.read(ROOT / "docs/inside_a_model.ipynb", as_version=4))
    kinds = [kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (1, 1)
    assert json.loads(next(tmp_path.glob("*/pruned/config.json")).read_text())["num_local_experts"] == 3


def test_the_api_page_has_every_public_name_and_no_other():
    page = (ROOT / "docs/api.md").read_text()
    public = {f"{module.__name__}.{name}" for module in (moe, moe.hf, moe.ops, plots) for name in module.__all__}
    assert set(re.findall(r"(?<![\w.])moe(?:\.\w+)+", page)) == public
    names = [*inspect.signature(moe.MoE.__init__).parameters, *inspect.signature(moe.Transformer.__init__).parameters]
    functions = [getattr(module, name) for module in (moe, moe.hf, moe.ops) for name in module.__all__]
    names += [name for f in functions if inspect.isfunction(f) for name in inspect.signature(f).parameters]
    names += [field.name for field in dataclasses.fields(moe.Stats) if field.repr]
    assert {name for name in names if not re.search(rf"\b{name}\b", page)} <= {"self"}


def test_the_config_page_has_every_key():
    rows = [line for line in (ROOT / "docs/config.md").read_text().splitlines() if line.startswith("| `")]
    keys = describe_keys().items()
    assert rows == [f"| `{key}` | `{json.dumps(value)}` | {text} |".replace('"', "") for key, (value, text) in keys]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
