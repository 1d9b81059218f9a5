"""The training state, and the compiled step that acts on it."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from moe import sharding
from moe.config.capacity import capacities
from moe.config.documents import segment_ids
from moe.config.models import model_factory, set_by_layer
from moe.config.schema import Config
from moe.data import roles
from moe.errors import warn
from moe.layers.finding import moe_layers, stats_by_layer, update_balance
from moe.model import weights
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.routing.stats import all_requests, pool, with_earlier
from moe.runs.checkpoint import Trees
from moe.training import compiling, preflight
from moe.training.objective import Batch, Outcome, Shares, build_objective, checked_outcome, reads_the_mask
from moe.training.optimizer import (
    GivenOptimizer,
    build_given,
    build_optimizer,
    check_optimizer,
    configured,
    fingerprint,
    own_descent,
)
from moe.training.schedule import build_schedule

T = TypeVar("T")
Windows = Int[Array, "microbatches batch window"]
Requests = Int[Array, "layers all_experts"]

SCAN_FROM = 16  # Blocks. With fewer, a loop saves little compiling.


class State(NamedTuple):
    params: nnx.State
    frozen: nnx.State  # The weights under LoRA's adapters. No checkpoint holds them.
    buffers: nnx.State  # What no gradient trains: random streams, selection biases and counts.
    optimizer: optax.OptState

    def as_trees(self) -> Trees:
        """As a checkpoint holds it."""
        return {"model": nnx.merge_state(self.params, self.buffers), "optimizer": self.optimizer}

    def with_trees(self, trees: Trees) -> "State":
        """Returns the state that a checkpoint holds, over these frozen weights."""
        params, buffers = nnx.split_state(trees["model"], nnx.Param, ...)
        return State(params, self.frozen, buffers, trees["optimizer"])


class Metrics(NamedTuple):
    outcome: Outcome
    grad_norm: Float[Array, ""]
    finite: Bool[Array, ""]  # If not, the step changed nothing.


def _scans(config: Config, mesh: Mesh) -> bool:
    if config.model.scan_blocks is not None:
        return config.model.scan_blocks
    # On CPU a loop slows the step. Without remat, it keeps far more for the backward pass.
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    return bool(config.model.remat) and not is_cpu and config.model.num_layers >= SCAN_FROM


class Step:
    """A model, an objective and an optimizer. Make and use it under `mesh`; making it compiles nothing.

    Args:
      optimizer: In place of the config's.
      done: The steps that the run began after. Their capacities need no program.
      has_chats: The windows' tokens carry roles.

    Attributes:
      gradients: From `(params, state, windows, capacity)` to the gradients, the outcome and the new buffers.
      optimizer_hash: Of one that was given.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        optimizer: GivenOptimizer | None = None,
        done: int = 0,
        has_chats: bool = False,
    ) -> None:
        self._config, train = config, config.train
        self._has_chats = has_chats
        self._make_model = model_factory(
            config.model,
            allow_import=True,
            scan_blocks=_scans(config, mesh),
            sequence_parallel=config.mesh.sequence_parallel,
        )
        self.abstract_model = nnx.eval_shape(lambda: self._make_model(nnx.Rngs(0)))
        preflight.check_model(config, self.abstract_model)
        self._graph = nnx.graphdef(self.abstract_model)
        self.objective = build_objective(train)
        optimizer = None if optimizer is None else configured(optimizer, config)
        self._own_descent = own_descent(config) if optimizer is None else None
        self._optimizer = build_given(
            build_optimizer(config) if optimizer is None else optimizer, build_schedule(config)
        )
        self.gradients = jax.grad(self._loss, has_aux=True) if train.microbatches == 1 else self._mean_gradients

        params, frozen, buffers = self._split(self.abstract_model)
        if optimizer is None:
            check_optimizer(config, params)
        self.optimizer_hash = None if optimizer is None else fingerprint(optimizer, params)
        self.abstract_state = sharding.placed(State(params, frozen, buffers, jax.eval_shape(self._init, params)), mesh)
        self._layout = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        shape = (train.microbatches, train.batch_size // train.microbatches, train.seq_len + 1)
        self.batch_sharding = NamedSharding(mesh, sharding.spec("microbatch", "batch"))
        arguments = self.abstract_state, jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.batch_sharding)

        if has_chats and train.objective and moe_layers(self.abstract_model):
            jax.eval_shape(self._warn_of_routed_padding, *arguments)

        # Some mistakes, in a user's own router say, show only when it is called. So all are traced now.
        self.traced: dict[Capacity, jax.stages.Traced] = {}
        self._held: dict[Capacity, list[Array]] = {}
        for capacity in capacities(config, done):
            step, self._held[capacity] = compiling.hoisted(functools.partial(self._step, capacity), *arguments)
            jitted = compiling.in_place(step, (self._layout, NamedSharding(mesh, jax.P())), mesh)
            self.traced[capacity] = jitted.trace(*arguments, [compiling.on_mesh(x, mesh) for x in self._held[capacity]])
        self._compiling: dict[Capacity, Future[jax.stages.Compiled]] = {}
        self._mesh = mesh

    def __call__(self, state: State, windows: Windows, capacity: Capacity) -> tuple[State, Metrics]:
        """It reuses the memory of `state`."""
        return self.compiled[capacity](state, windows, self._placed[capacity])

    @functools.cached_property
    def _placed(self) -> dict[Capacity, list[Array]]:
        """What the step closes over. Each array goes to the devices once, for all capacities."""
        held = {id(x): x for arrays in self._held.values() for x in arrays}
        placed = {key: jax.device_put(x, compiling.on_mesh(x, self._mesh).sharding) for key, x in held.items()}
        return {capacity: [placed[id(x)] for x in arrays] for capacity, arrays in self._held.items()}

    def start_compiling(self) -> None:
        """At the first capacity, on other cores, while the caller makes or loads the weights."""
        threads, (capacity, traced) = ThreadPoolExecutor(1), next(iter(self.traced.items()))
        self._compiling[capacity] = threads.submit(traced.lower().compile)
        threads.shutdown(wait=False)

    @functools.cached_property
    def compiled(self) -> dict[Capacity, jax.stages.Compiled]:
        """All before the first runs, so that a failure in a late one costs no training."""
        return {
            capacity: self._compiling[capacity].result() if capacity in self._compiling else traced.lower().compile()
            for capacity, traced in self.traced.items()
        }

    @property
    def costliest_capacity(self) -> Capacity:
        return max(self.compiled, key=lambda capacity: sum(compiling.memory_of(self.compiled[capacity])))

    def memory(self) -> compiling.Memory:
        return compiling.memory_of(self.compiled[self.costliest_capacity])

    def model(self, state: State, capacity: Capacity) -> Model:
        """A copy, whose random draws leave `state` as it is."""
        model = nnx.merge(self._graph, state.params, state.frozen, state.buffers, copy=True)
        set_by_layer(model, "capacity_factor", capacity)
        return model

    def state_of(self, model: Model, optimizer: optax.OptState) -> State:
        return State(*self._split(model), optimizer)

    def _split(self, model: Model) -> tuple[nnx.State, nnx.State, nnx.State]:
        return weights.split(model, self._config.model.lora.rank)

    def initialize(self, seed: int) -> State:
        """Our arrays are made one by one, each sharded. A program for all would compile longer than the step."""
        is_users = self._config.model.architecture or self._config.model.mixer
        if is_users and self._config.mesh.fsdp > 1:  # Or its weights would first be whole on each device.
            return jax.jit(lambda: self._new_state(seed, self._init), out_shardings=self._layout)()
        state = self._new_state(seed, jax.jit(self._init, out_shardings=self._layout.optimizer))
        # The step reuses this memory, and a user's class may hold an array twice, or share it with its module.
        return jax.device_put(jax.tree.map(jnp.array, state) if is_users else state, self._layout)

    def initial_buffers(self, seed: int) -> nnx.State:
        """Without making the weights."""
        return jax.jit(lambda: self._new_state(seed, self._init).buffers, out_shardings=self._layout.buffers)()

    def _new_state(self, seed: int, init_optimizer: Callable[[nnx.State], optax.OptState]) -> State:
        params, frozen, buffers = self._split(self._make_model(nnx.Rngs(jax.random.key(seed))))
        return State(params, frozen, buffers, init_optimizer(params))

    def _init(self, params: nnx.State) -> optax.OptState:
        # A step donates its state, so no two arrays of that may be one.
        return jax.tree.map(jnp.copy, self._optimizer.init(params))

    def _batch(self, windows: Int[Array, "... window"]) -> Batch:
        windows = windows.reshape(-1, windows.shape[-1])
        tokens, targets = windows[:, :-1], windows[:, 1:]
        segments = segment_ids(self._config, tokens, self._has_chats)
        if not self._has_chats:
            return Batch(tokens, targets, jnp.ones(tokens.shape, jnp.float32), segments)
        scored = roles.is_scored(targets).astype(jnp.float32)
        return Batch(roles.ids_of(tokens), roles.ids_of(targets), scored, segments, roles.is_real(tokens))

    def _warn_of_routed_padding(self, state: State, windows: Windows) -> None:
        model = self.model(state, capacities(self._config)[0])
        if not reads_the_mask(self.objective, model, self._batch(windows[0])):
            warn("train.objective does not give batch.mask to the model, so padding takes experts' slots.")

    def _shares(self, windows: Windows) -> Shares | None:
        """Of each microbatch. In plain text they are all alike."""
        if not self._has_chats:
            return None
        counts = roles.is_scored(windows[..., 1:]).sum((1, 2)), roles.is_real(windows[..., :-1]).sum((1, 2))
        return Shares(*(count * len(count) / jnp.maximum(count.sum(), 1) for count in counts))

    def _loss(
        self,
        params: nnx.State,
        state: State,
        windows: Array,
        capacity: Capacity,
        earlier: Requests | None = None,
        shares: Shares | None = None,
    ) -> tuple[Float[Array, ""], tuple[Outcome, nnx.State]]:
        """Of one microbatch, with the buffers after all draws."""
        model = self.model(state._replace(params=params), capacity)
        outcome = checked_outcome(self.objective(model, self._batch(windows)))
        layers = moe_layers(model)
        stats_by_layer(outcome.stats, len(layers))  # Refuses those that leave a layer out.
        if earlier is not None:
            outcome = outcome._replace(stats=with_earlier(outcome.stats, earlier, layers[0].balance_weight))
        if shares is not None:
            outcome = shares.weigh(outcome)
        _, _, buffers = self._split(model)
        return outcome.loss + outcome.stats.aux_loss, (outcome, nnx.filter_state(buffers, nnx.Not(nnx.Intermediate)))

    def _mean_gradients(
        self, params: nnx.State, state: State, windows: Windows, capacity: Capacity
    ) -> tuple[nnx.State, tuple[Outcome, nnx.State]]:
        """Means over the microbatches, with their counts added up."""

        def add(sums: tuple, microbatch: tuple[Array, Shares | None]) -> tuple[tuple, Outcome]:
            (total, buffers, earlier), (part, shares) = sums, microbatch
            so_far = state._replace(buffers=buffers)
            grads, (outcome, buffers) = jax.grad(self._loss, has_aux=True)(
                params, so_far, part, capacity, earlier, shares
            )
            return (optax.tree.add(total, grads), buffers, _with_requests(earlier, outcome)), outcome

        start = optax.tree.zeros_like(params), state.buffers, self._no_requests(state, windows, capacity)
        (total, buffers, _), outcomes = jax.lax.scan(add, start, (windows, self._shares(windows)))
        outcome = pool(outcomes)._replace(kept_by_microbatch=outcomes.stats.kept)
        return optax.tree.scale(1 / len(windows), total), (outcome, buffers)

    def _no_requests(self, state: State, windows: Windows, capacity: Capacity) -> Requests | None:
        """What the step's first microbatch adds its requests to, if the balance loss spans them all."""
        moe = self._config.model.moe
        if moe is None or moe.balance_scope != "step":
            return None
        requests = jax.eval_shape(
            lambda: all_requests(self._loss(state.params, state, windows[0], capacity)[1][0].stats)
        )
        return jnp.zeros(requests.shape, requests.dtype)

    def _value_at(self, state: State, windows: Windows, capacity: Capacity, params: nnx.State) -> Float[Array, ""]:
        """For line searches."""

        def add(earlier: Requests | None, microbatch: tuple[Array, Shares | None]) -> tuple[Requests | None, Array]:
            part, shares = microbatch
            value, (outcome, _) = self._loss(params, state, part, capacity, earlier, shares)
            return _with_requests(earlier, outcome), value

        microbatches = windows, self._shares(windows)
        return jax.lax.scan(add, self._no_requests(state, windows, capacity), microbatches)[1].mean()

    def _step(self, capacity: Capacity, state: State, windows: Windows) -> tuple[State, Metrics]:
        """Either way to descend keeps what is not finite out of the parameters."""
        if self._own_descent is None:
            grads, (outcome, buffers) = self.gradients(state.params, state, windows, capacity)
            with jax.named_scope("optimizer"):
                value = outcome.loss + outcome.stats.aux_loss
                value_at = functools.partial(self._value_at, state, windows, capacity)
                updates, optimizer = self._optimizer.update(
                    grads, state.optimizer, state.params, value=value, grad=grads, value_fn=value_at
                )
                grad_norm = optax.tree.norm(grads)
                finite = jnp.isfinite(value + grad_norm)
                params = _select(finite, optax.apply_updates(state.params, updates), state.params)
            model = self.model(state._replace(params=params, buffers=buffers), capacity)
        else:
            model = self.model(state, capacity)
            descent = self._own_descent(self._config, model, self._batch(windows), self._optimizer, state.optimizer)
            outcome, grad_norm, finite, optimizer = descent
            params, _, _ = self._split(nnx.clone(model))
        if not state.frozen:  # Under LoRA, routers and experts stay as they are.
            getattr(model, "update_balance", functools.partial(update_balance, model))(outcome.stats)
            for after_step in (hook for layer in moe_layers(model) for hook in layer.hooks("after_step")):
                after_step()
        new = _select(finite, self.state_of(model, optimizer), state._replace(params=params))
        return new, Metrics(outcome, grad_norm, finite)


def _with_requests(earlier: Requests | None, outcome: Outcome) -> Requests | None:
    return None if earlier is None else earlier + all_requests(outcome.stats)


def _select(condition: Bool[Array, ""], new: T, old: T) -> T:
    def one(new: Array, old: Array) -> Array:
        if new is old:
            return old
        if jnp.result_type(new) != old.dtype:  # Some optimizers widen a part of their state at the first update.
            new = jnp.asarray(new, old.dtype)
        return jax.lax.select(condition, new, old)

    return jax.tree.map(one, new, old)
