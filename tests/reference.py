"""The layer as plain loops over tokens, from the definitions in docs/routing.md. It imports nothing of `moe`."""

import collections
import dataclasses
import itertools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

ACTIVATIONS = {
    "swiglu": lambda h: h / (1 + jnp.exp(-h)),
    "geglu": lambda h: h * (1 + jax.lax.erf(h / math.sqrt(2))) / 2,
    "gelu": lambda h: h * (1 + jax.lax.erf(h / math.sqrt(2))) / 2,
    "relu": lambda h: jnp.maximum(h, 0),
    "relu2": lambda h: jnp.maximum(h, 0) ** 2,
}


def murmur(h):
    h = (h ^ h >> 16) * 0x85EBCA6B % 2**32
    h = (h ^ h >> 13) * 0xC2B2AE35 % 2**32
    return h ^ h >> 16


def best_first(scores):
    return [e for e in sorted(range(len(scores)), key=lambda e: -scores[e]) if scores[e] > -np.inf]


@dataclasses.dataclass
class Reference:
    num_experts: int
    top_k: int
    capacity_factor: float | None = 1.25
    drop: str = "position"
    sequences_per_group: int | str = 1
    renormalize_kept: bool = False
    balance_scope: str = "batch"
    activation: str = "swiglu"
    use_bias: bool = False
    shared_experts: int = 0
    d_latent: int | None = None
    latent_norm: bool = False
    router: str = "top_k"
    capacity_pool: int = 1
    count_padding: bool = True
    null_experts: int = 0
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def choices(self):
        return self.num_experts + self.null_experts

    def logits(self, params, x, key):
        # The one thing shared with the layer: which key feeds which draw.
        key = jax.random.split(key)[0]
        if jitter := self.options.get("jitter"):
            x = x * jax.random.uniform(jax.random.fold_in(key, 0), x.shape, minval=1 - jitter, maxval=1 + jitter)
        if self.router == "hash":
            return jnp.zeros((*x.shape[:2], self.choices))
        logits = x @ params["router"]["kernel"] + params["router"].get("bias", 0)
        return logits + self.options.get("noise", 0) * jax.random.normal(jax.random.fold_in(key, 1), logits.shape)

    def scores(self, logits):
        if self.options.get("score") == "sigmoid" or self.router == "threshold":
            return 1 / (1 + jnp.exp(-logits))
        return jnp.exp(logits) / jnp.exp(logits).sum(-1, keepdims=True)

    def gates(self, scores, chosen):
        """The gate that each expert would have for a token that chose `chosen`."""
        normalize = self.options.get("normalize", self.top_k > 1 and self.router not in ("expert_choice", "threshold"))
        if normalize or self.options.get("score") == "softmax_after_top_k":
            scores = scores / sum(scores[e] for e in chosen)
        return self.options.get("scale", 1) * scores

    def rankings(self, scores, tokens, bias, token_ids):
        """Each token's experts, best first."""
        table = np.array([scores[token] for token in tokens], np.float64).reshape(-1, self.choices)
        if self.router == "hash":
            pairs = [[int(token_ids[t]) * self.choices + e for e in range(self.choices)] for t in tokens]
            table = np.array([[murmur(pair) >> 8 for pair in row] for row in pairs])
        if self.router == "sinkhorn":
            for _ in range(8):
                table /= table.sum(1, keepdims=True)
                table /= table.sum(0, keepdims=True)
        table = table + bias
        if groups := self.options.get("expert_groups"):
            for row in table:
                members = row.reshape(groups, -1)
                members[best_first(np.sort(members)[:, -2:].sum(1))[self.options["top_groups"] :]] = -np.inf
        return dict(zip(tokens, map(best_first, table), strict=True))

    def decide(self, params, x, mask, token_ids, key, bias=0):
        """For each real token (b, s): the experts it asked for, and those it got, with None where it got none."""
        logits, (batch, seq) = np.asarray(self.logits(params, x, key)), mask.shape
        scores = np.asarray(self.scores(logits))
        size = batch if self.sequences_per_group == "batch" else self.sequences_per_group
        lots = np.asarray(jax.random.uniform(jax.random.split(key)[1], (batch // size, seq, size, self.top_k)))
        asked, got = {}, {}
        for first in range(0, batch, size):
            counted = [
                (b, s) for s in range(seq) for b in range(first, first + size) if mask[b, s] or self.count_padding
            ]
            tokens = [token for token in counted if mask[token]]
            slots = math.inf
            if self.capacity_factor:
                share = Fraction(str(self.capacity_factor)) * len(counted) * self.top_k / self.choices
                slots = math.ceil(share) * self.capacity_pool
            ranking = self.rankings(scores, tokens, bias, token_ids)
            for token in tokens:
                asked[token] = ranking[token][: self.top_k]
                if self.router == "threshold":
                    asked[token] = [e for e in range(self.num_experts) if (logits[token] + bias)[e] > 0]
                if self.router == "expert_choice":
                    asked[token] = list(range(self.num_experts))
                got[token] = [None] * len(asked[token])
            gates = {token: self.gates(scores[token], asked[token]) for token in tokens}
            requests = [(t, k) for t in tokens for k, e in enumerate(asked[t]) if e < self.num_experts]
            if self.drop == "paced":
                requests = self.paced(counted, requests, asked, gates, slots)
            urgency = {
                "first_choice": lambda t, k: k,
                "priority": lambda t, k, gates=gates: -gates[t][asked[t][k]],
                "random": lambda t, k: -lots[t[0] // size, t[1], t[0] % size, k],
            }.get("priority" if self.router == "expert_choice" else self.drop, lambda t, k: 0)
            self.serve(sorted(requests, key=lambda pair: urgency(*pair)), asked, got, ranking, slots)
        if self.router == "expert_choice":
            asked = got = {token: [e for e in experts if e is not None] for token, experts in got.items()}
        return asked, got

    def serve(self, requests, asked, got, ranking, slots):
        load = collections.Counter()

        def take(token, k, candidates):
            for e in candidates:
                if e < self.num_experts and e not in got[token] and load[e // self.capacity_pool] < slots:
                    load[e // self.capacity_pool] += 1
                    got[token][k] = e
                    return

        for token, own in itertools.groupby(requests, key=lambda pair: pair[0]):
            choices = [k for _, k in own]
            for k in choices:
                take(token, k, [asked[token][k]])
            for k in choices:
                if self.drop == "reroute" and got[token][k] is None:
                    take(token, k, ranking[token][self.top_k :])

    def paced(self, counted, requests, asked, gates, slots):
        """The requests that clear the bar."""

        def level(token, k):
            fraction, exponent = math.frexp(min(max(gates[token][asked[token][k]], 2**-12), 15.99))
            return exponent, math.floor(64 * fraction)

        def pool(token, k):
            return asked[token][k] // self.capacity_pool

        length, earlier, worthy = max(1, math.ceil(len(counted) / 32)), [], []
        for seen in range(0, len(counted), length):
            stretch = [request for request in requests if request[0] in counted[seen : seen + length]]
            taken = collections.Counter(pool(*request) for request in worthy)
            wanted = collections.Counter(pool(*request) for request in earlier)
            levels = [level(*request) for request in earlier]
            for request in stretch:
                rate = (wanted[pool(*request)] + 16 * self.capacity_pool) / (seen + 16 * self.choices / self.top_k)
                higher = sum(other > level(*request) for other in levels) / max(1, len(levels))
                most = min(self.capacity_pool, self.num_experts if self.router == "threshold" else self.top_k)
                needed = min((1 + 0.35 / self.capacity_pool**0.5) * rate * higher, most) * (len(counted) - seen)
                if slots - taken[pool(*request)] >= needed:
                    worthy.append(request)
            earlier += stretch
        return worthy

    def network(self, params, x, expert=...):
        def linear(name, x):
            return x @ params[name]["kernel"][expert] + (params[name]["bias"][expert] if self.use_bias else 0)

        if self.activation.endswith("glu"):
            return linear("down", ACTIVATIONS[self.activation](linear("gate", x)) * linear("up", x))
        return linear("down", ACTIVATIONS[self.activation](linear("up", x)))

    def apply(self, params, x, key, asked, got):
        """The output, the balance loss and the z-loss, for decisions already made."""
        logits = self.logits(params, x, key)
        scores, rows = self.scores(logits), collections.defaultdict(lambda: jnp.zeros(x.shape[-1]))
        for token, chosen in asked.items():
            gates, kept = self.gates(scores[token], chosen), [e for e in got[token] if e is not None]
            if self.renormalize_kept and kept:
                gates = gates * sum(gates[e] for e in chosen) / sum(gates[e] for e in kept)
            latent = params.get("latent")
            routed = x[token] @ latent["down"]["kernel"] if self.d_latent else x[token]
            total = sum((gates[e] * self.network(params["experts"], routed, e) for e in kept), 0 * routed)
            if self.latent_norm:
                total *= latent["scale"] / jnp.sqrt((total**2).mean() + 1e-6)
            rows[token] += total @ latent["up"]["kernel"] if self.d_latent else total
            if self.shared_experts:
                rows[token] += self.network(params["shared"], x[token])
        y = jnp.stack([rows[token] for token in np.ndindex(x.shape[:2])]).reshape(x.shape)
        if self.router == "hash":
            return y, 0.0, 0.0
        z = sum(jnp.log(jnp.exp(logits[token]).sum()) ** 2 for token in asked) / len(asked)
        if self.router == "threshold":
            return y, 0.0, z

        scopes = collections.defaultdict(list)
        for token in asked:
            scopes[token[0] if self.balance_scope == "sequence" else 0].append(token)
        balance = 0
        for tokens in scopes.values():
            load = np.bincount([e for token in tokens for e in asked[token]], minlength=self.choices)
            mean_probs = sum(scores[token] / scores[token].sum() for token in tokens) / len(tokens)
            balance += self.choices * (load / load.sum() * mean_probs).sum() / len(scopes)
        return y, balance, z
