import functools
import json

import jax
import pytest
from flax import nnx

import moe
from moe.config.loading import load_config
from moe.config.models import layer_factory
from moe.routing.routers import ROUTERS
from tests.layers.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_yaml_gives_the_layer_that_arguments_give(name):
    settings = dict(CASES[name], d_hidden=10)
    options, router = settings.pop("options", {}), settings.pop("router", "top_k")
    config = load_config(None, [f"model.moe={json.dumps(settings | {'router': router, 'router_options': options})}"])
    from_yaml = layer_factory(config.model.moe, "float32", allow_import=False)
    direct = functools.partial(
        moe.MoE, **settings, router=functools.partial(ROUTERS[router], **options), dtype="float32"
    )

    def structure(make):
        """Holds every setting, as static data."""
        return jax.tree.structure(nnx.eval_shape(lambda: make(d_model=6, rngs=nnx.Rngs(0))))

    assert structure(from_yaml) == structure(direct)
    assert structure(from_yaml) != structure(functools.partial(direct, z_weight=0.5))
