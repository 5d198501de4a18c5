"""Turns the figures of `run.py` into tables and a chart."""

import statistics

PEERS = ("ray_train", "bare", "horovod", "torch", "jax", "keras")
HEADLINE = ("mlp", "wide", "cnn")
RIVALS = {
    "Horovod": ["horovod"],
    "the better of PyTorch and JAX": ["torch", "jax"],
    "one Keras process": ["keras"],
}
# Contenders start from the same weights, but each shuffles in its own way.
LOSS_TOLERANCE = 0.1


def median(rounds, name):
    return statistics.median(each[name] for each in rounds)


def baseline(own):
    return own.get("raydist") or own.get("fit")


def unequal_losses(results):
    """The limit trains another model on each worker, so its loss is not compared."""
    return [
        f"{model} with {contender}"
        for model, own in results.items()
        for contender, rounds in own.items()
        if baseline(own) and contender != "limit"
        if not abs(median(rounds, "loss") / median(baseline(own), "loss") - 1) <= LOSS_TOLERANCE
    ]


def tables(results):
    rows = [
        [
            "model",
            "contender",
            "rows/s (range)",
            "raydist's ratio",
            "first step, s",
            "worker, MB",
            "loss",
        ]
    ]
    kinds = ("compute", "communication", "input", "hooks", "checkpoints")
    shares, accuracies = [["model", *kinds]], [["model", "contender", "test accuracy"]]
    for model, own in results.items():
        ours = baseline(own)
        accuracies += [
            [model, contender, f"{median(rounds, 'accuracy'):.2%}"]
            for contender, rounds in own.items()
            if "accuracy" in rounds[0]
        ]
        for contender, rounds in own.items():
            rates = [each["rows_per_sec"] for each in rounds]
            rate = statistics.median(rates)
            rows.append(
                [
                    model,
                    contender,
                    f"{rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
                    f"{median(ours, 'rows_per_sec') / rate:.2f}" if ours else "",
                    f"{median(rounds, 'first_step_secs'):.1f}",
                    f"{median(rounds, 'memory_mb'):,.0f}",
                    f"{median(rounds, 'loss'):.3f}",
                ]
            )
        if ours:
            shares.append([model, *(f"{median(ours, f'{kind}_share'):.1%}" for kind in kinds)])
    found = rows, headline(results), shares, accuracies
    return "\n\n".join(markdown(each) for each in found if each[1:])


def headline(results):
    rows = [["raydist's rows/s against", *HEADLINE, "geometric mean"]]
    rates = [
        {name: median(rounds, "rows_per_sec") for name, rounds in results.get(model, {}).items()}
        for model in HEADLINE
    ]
    for title, names in RIVALS.items():
        if all(own.keys() >= {"raydist", *names} for own in rates):
            ratios = [own["raydist"] / max(map(own.get, names)) for own in rates]
            rows.append(
                [title, *(f"{x:.2f}" for x in (*ratios, statistics.geometric_mean(ratios)))]
            )
    return rows


def markdown(rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    )


def chart(results, path):
    from matplotlib.figure import Figure

    height = -(-len(results) // 3)
    figure = Figure(figsize=(12, 2.6 * height), layout="constrained")
    for at, (model, own) in enumerate(results.items(), 1):
        axes = figure.add_subplot(height, 3, at, title=model, xlabel="thousand rows/s")
        for contender, rounds in reversed(own.items()):
            rates = [each["rows_per_sec"] / 1000 for each in rounds]
            middle = statistics.median(rates)
            color = "darkgray" if contender in PEERS else "lightblue"
            spread = [[middle - min(rates)], [max(rates) - middle]]
            axes.barh(
                contender, middle, xerr=spread, color="C0" if rounds is baseline(own) else color
            )
    figure.savefig(path, dpi=90)
