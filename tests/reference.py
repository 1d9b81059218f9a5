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
    router: str = "top_k"
    options: dict = dataclasses.field(default_factory=dict)

    def logits(self, params, x, key):
        # The one thing shared with the layer: which key feeds which draw.
        key = jax.random.split(key)[0]
        if jitter := self.options.get("jitter"):
            x = x * jax.random.uniform(jax.random.fold_in(key, 0), x.shape, minval=1 - jitter, maxval=1 + jitter)
        if self.router == "hash":
            return jnp.zeros((*x.shape[:2], self.num_experts))
        logits = x @ params["router"]["kernel"] + params["router"].get("bias", 0)
        return logits + self.options.get("noise", 0) * jax.random.normal(jax.random.fold_in(key, 1), logits.shape)

    def scores(self, logits):
        if self.options.get("score") == "sigmoid":
            return 1 / (1 + jnp.exp(-logits))
        return jnp.exp(logits) / jnp.exp(logits).sum(-1, keepdims=True)

    def gates(self, scores, chosen):
        """The gate that each expert would have for a token that chose `chosen`."""
        normalize = self.options.get("normalize", self.top_k > 1 and self.router != "expert_choice")
        if normalize or self.options.get("score") == "softmax_after_top_k":
            scores = scores / sum(scores[e] for e in chosen)
        return self.options.get("scale", 1) * scores

    def rankings(self, scores, tokens, bias, token_ids):
        """Each token's experts, best first."""
        table = np.array([scores[token] for token in tokens], np.float64).reshape(-1, self.num_experts)
        if self.router == "hash":
            pairs = [[int(token_ids[t]) * self.num_experts + e for e in range(self.num_experts)] for t in tokens]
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
        """For each real token (b, s): the experts it asked for, and those it got, with None for a drop."""
        scores, (batch, seq) = np.asarray(self.scores(self.logits(params, x, key))), mask.shape
        size = batch if self.sequences_per_group == "batch" else self.sequences_per_group
        capacity = math.inf
        if self.capacity_factor:
            capacity = math.ceil(Fraction(str(self.capacity_factor)) * size * seq * self.top_k / self.num_experts)
        lots = np.asarray(jax.random.uniform(jax.random.split(key)[1], (batch // size, seq, size, self.top_k)))
        asked, got = {}, {}
        for first in range(0, batch, size):
            tokens = [(b, s) for s in range(seq) for b in range(first, first + size) if mask[b, s]]
            if self.router == "expert_choice":
                picks = [sorted(tokens, key=lambda t: -scores[t][e])[:capacity] for e in range(self.num_experts)]
                for token in tokens:
                    asked[token] = got[token] = [e for e in range(self.num_experts) if token in picks[e]]
                continue
            ranking = self.rankings(scores, tokens, bias, token_ids)
            for token in tokens:
                asked[token], got[token] = ranking[token][: self.top_k], [None] * self.top_k
            urgency = {
                "first_choice": lambda t, k: k,
                "priority": lambda t, k: -self.gates(scores[t], asked[t])[asked[t][k]],
                "random": lambda t, k: -lots[t[0] // size, t[1], t[0] % size, k],
            }.get(self.drop, lambda t, k: 0)
            load = collections.Counter()
            for token, k in sorted(itertools.product(tokens, range(self.top_k)), key=lambda pair: urgency(*pair)):
                candidates = [asked[token][k]]
                if self.drop == "reroute":
                    candidates += [e for e in ranking[token][self.top_k :] if e not in got[token]]
                got[token][k] = next((e for e in candidates if load[e] < capacity), None)
                load[got[token][k]] += 1
        return asked, got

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
            for e in kept:
                rows[token] += gates[e] * self.network(params["experts"], x[token], e)
            if self.shared_experts:
                rows[token] += self.network(params["shared"], x[token])
        y = jnp.stack([rows[token] for token in np.ndindex(x.shape[:2])]).reshape(x.shape)
        if self.router == "hash":
            return y, 0.0, 0.0

        scopes = collections.defaultdict(list)
        for token in asked:
            scopes[token[0] if self.balance_scope == "sequence" else 0].append(token)
        balance = 0
        for tokens in scopes.values():
            load = np.bincount([e for token in tokens for e in asked[token]], minlength=self.num_experts)
            mean_probs = sum(scores[token] / scores[token].sum() for token in tokens) / len(tokens)
            balance += self.num_experts * (load / load.sum() * mean_probs).sum() / len(scopes)
        return y, balance, sum(jnp.log(jnp.exp(logits[token]).sum()) ** 2 for token in asked) / len(asked)
