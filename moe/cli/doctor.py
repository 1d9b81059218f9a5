"""Check every kernel on the devices present, or with a config only those it uses."""

import argparse
import importlib.metadata
import platform

from moe import __version__
from moe.cli import shared
from moe.runtime import hardware

USAGE = shared.CONFIG_USAGE
add_arguments = shared.add_config

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def run(arguments: argparse.Namespace) -> int:
    given = shared.given_config(arguments)
    import jax

    from moe import doctor
    from moe.config.building import build_mesh
    from moe.doctor import passes, verification
    from moe.training.building import build
    from moe.training.planning import resolve_for_a_plan

    if arguments.words:
        config, open_data = resolve_for_a_plan(given)
        with jax.set_mesh(build_mesh(config.mesh, jax.devices())):
            parts = build(config, open_data=open_data)
            uses = verification.uses(parts.model.abstract, config.train.seq_len, parts.data.packings)
            checks = [use.check for use in uses]
    else:
        checks = doctor.all_checks()
    _introduce()
    failures = 0
    for result in map(passes.run_and_remember, checks):
        print(result, flush=True)
        failures += not result.passed
    print(f"{failures} of {len(checks)} checks failed." if failures else f"All {len(checks)} checks passed.")
    return int(failures > 0)


def _introduce() -> None:
    import jax

    from moe.ops import native

    versions = (f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    print(f"ragged-moe {__version__}, Python {platform.python_version()}, {', '.join(versions)}")
    print(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    if warning := hardware.idle_gpu_warning(jax.default_backend()):
        print(f"Warning: {warning}")
    if jax.default_backend() == "cpu" and (cause := native.why_missing()):
        print(f"The native kernels are left out, since {cause}.")
    if jax.device_count() == 1:
        print("With one device there is no all-to-all to check.")
