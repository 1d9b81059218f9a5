"""What this machine has, and what a config needs. A program of its own, since the runner must leave the cards free."""

import json
import sys

import jax

from moe.config.loading import load_config
from moe.config.models import abstract_model
from moe.errors import UsageError
from moe.model.cost import size
from moe.runtime import hardware, setup
from moe.training.resolving import resolve

_BYTES_PER_PARAMETER = 12  # A float32 weight and AdamW's two moments.


def probe(file: str, *overrides: str) -> dict[str, object]:
    config = resolve(load_config(file, overrides))
    parameters = size(abstract_model(config.model))
    is_on_gpu = jax.default_backend() == "gpu"
    return {
        "description": f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}",
        "cards": jax.device_count() if is_on_gpu else 0,
        "why_no_card": None if is_on_gpu else hardware.idle_gpu_warning(jax.default_backend()) or "JAX finds no GPU.",
        "checkpoint_bytes": _BYTES_PER_PARAMETER * parameters,
    }


if __name__ == "__main__":
    setup.quiet_logs()
    try:
        print(json.dumps(probe(*sys.argv[1:])))
    except UsageError as error:
        sys.exit(str(error))
