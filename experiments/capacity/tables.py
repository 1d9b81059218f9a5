"""Prints the tables of README.md from the CSV files: `python -m experiments.capacity.tables`."""

from collections.abc import Sequence

from experiments.capacity.arms import AS_TRAINED, BASELINE, DROPLESS, GUEST, LADDER, RESULTS, SIZES, Arm, Results
from moe.study.document import Table, to_markdown
from moe.study.scaling import interval
from moe.study.statistics import Estimate

LOSS_FREE, POOL, TIGHT_POOL = Arm("loss-free"), Arm("pooled paced 1.0"), Arm("pooled paced 0.75")
RIVALS = [
    (LOSS_FREE.with_guest(), LOSS_FREE),
    (POOL, GUEST),
    (POOL, LOSS_FREE.with_guest()),
    (POOL, LOSS_FREE),
    (POOL, Arm("null experts")),
    (Arm("pooled paced 1.0, loss-free"), LOSS_FREE.with_guest()),
    (Arm("pooled paced 1.0, loss-free"), LOSS_FREE),
    (Arm("quantile"), LOSS_FREE),
    (Arm("quantile"), GUEST),
    (Arm("position 1.25"), GUEST),
    (TIGHT_POOL, GUEST),
    (TIGHT_POOL, Arm("top-3")),
    (TIGHT_POOL, Arm("top-3").with_guest()),
]
EVERY_ARM = [
    *map(Arm, ("balance loss", "by device", "loss-free", "quantile", "threshold")),
    *(Arm("balance loss", placement) for placement in ("repacked", "one_guest", "two_guests")),
    *(Arm("loss-free", placement) for placement in ("repacked", "one_guest")),
    *(Arm(f"{rule} {factor}") for rule in ("position", "paced") for factor in (1.25, 1.0)),
    *(Arm(f"pooled {rule} {factor}") for rule in ("position", "paced", "priority") for factor in (1.0, 0.75)),
    *(Arm("pooled paced 1.0, loss-free"), Arm("null experts"), Arm("top-3").with_guest(), Arm("dense")),
]
BATCHES = [BASELINE, Arm("balance loss", "repacked"), GUEST, LOSS_FREE, LOSS_FREE.with_guest()]


def _gap(gap: Estimate) -> str:
    return f"{gap.mean:+z.3f} ± {gap.margin:.3f}" if gap.mean else "0"


def _multiplier(log_multiplier: Estimate) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*interval(log_multiplier)) if log_multiplier.mean else "1"


def _range(values: Sequence[float], layout: str = ".2f") -> str:
    return " to ".join(dict.fromkeys(format(end(values), layout) for end in (min, max)))


def sizes(results: Results) -> Table:
    def row(size: str) -> list[str]:
        def mean(column: str) -> float:
            return results.mean(BASELINE, size, column)

        share = mean("expert_flops_per_token") * mean("tokens") / mean("flops")
        counts = f"{mean('parameters') / 1e6:.2f}M", f"{mean('tokens') / 1e6:.2f}M", f"{mean('flops'):.1e}"
        return [size, *counts, f"{share:.0%}", f"{mean('learning_rate'):g}", f"{mean(DROPLESS):.3f}"]

    header = ["Size", "Parameters", "Tokens", "FLOPs", "Of those, in experts", "Learning rate", "Baseline's loss"]
    return Table(header, list(map(row, SIZES)))


def ladder(results: Results) -> Table:
    def row(arm: Arm) -> list[str]:
        gaps = [_gap(results.gap(arm, size)) for size in SIZES]
        dropped = [results.mean(arm, size, "train_drop_rate") for size in SIZES]
        work = _range([results.work(arm, size) for size in SIZES])
        multipliers = (results.comparison(arm, cost=cost).log_multiplier for cost in ("busiest_flops", "flops"))
        return [str(arm), *gaps, _range(dropped, ".0%") if any(dropped) else "", work, *map(_multiplier, multipliers)]

    header = ["Arm", "Loss: small", "Medium", "Large", "Dropped", "Work", "Multiplier", "On one device"]
    return Table(header, list(map(row, LADDER)))


def rivals(results: Results) -> Table:
    def row(arm: Arm, rival: Arm) -> list[str]:
        both = [results.comparison(arm, rival, loss=loss) for loss in (DROPLESS, AS_TRAINED)]
        largest = [_multiplier(own.log_multipliers[-1]) if own.sizes > 1 else "" for own in both]
        return [str(arm), str(rival), *(_multiplier(own.log_multiplier) for own in both), *largest]

    header = ["Arm", "Against", "Multiplier", "As trained", "At the large size", "There, as trained"]
    return Table(header, [row(*pair) for pair in RIVALS])


def every_arm(results: Results) -> Table:
    even_buffer = results.mean(POOL, "medium", "exchange_bytes")

    def row(arm: Arm) -> list[str]:
        def mean(column: str) -> float:
            return results.mean(arm, "medium", column)

        def multiplier(loss: str) -> str:
            return _multiplier(results.comparison(arm, loss=loss, sizes=["medium"]).log_multiplier)

        judged = [str(arm), _gap(results.gap(arm, "medium")), multiplier(DROPLESS)]
        if not results.values(arm, "medium", "device_imbalance"):
            return [*judged, *[""] * 6]
        as_trained = multiplier(AS_TRAINED) if results.is_causal(arm) else "leaks"
        drops = [as_trained, f"{dropped:.0%}"] if (dropped := mean("train_drop_rate")) else ["", ""]
        load = f"{mean('device_imbalance'):.2f}", f"{results.work(arm, 'medium'):.2f}"
        sent, buffer = mean("token_bytes") + mean("guest_bytes"), mean("exchange_bytes") / even_buffer
        return [*judged, *drops, *load, f"{sent:,.0f}", f"{buffer:.2f}"]

    header = ["Arm", "Loss", "Multiplier", "As trained", "Dropped", "Imbalance", "Work", "Bytes", "Buffer"]
    return Table(header, list(map(row, EVERY_ARM)))


def batches(results: Results) -> Table:
    rows = [[str(arm), *(f"{results.work(arm, size):.2f}" for size in ("medium", "large batch"))] for arm in BATCHES]
    return Table(["Arm", "Work, at 2,048 tokens a step", "At 16,384"], rows)


def rates(results: Results) -> Table:
    arms = [Arm(setting) for setting in dict.fromkeys(row["setting"] for row in results.rows)]
    columns = ("Loss", DROPLESS, ".3f"), ("Imbalance", "device_imbalance", ".2f")
    rows = [[name, *(format(results.mean(arm, "", own), layout) for arm in arms)] for name, own, layout in columns]
    return Table(["Rate", *(arm.setting.partition("=")[2] for arm in arms)], rows)


def tables() -> list[Table]:
    results = Results.read()
    of_the_sweep = [table(results) for table in (sizes, ladder, rivals, every_arm, batches)]
    return [*of_the_sweep, rates(Results.read(RESULTS / "rates.csv"))]


if __name__ == "__main__":
    print(to_markdown(tables()))
