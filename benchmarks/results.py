"""Turn the figures of races into the rows of one table, and those into one chart."""

from statistics import geometric_mean

COLUMNS = ["Work", "Through", "Small", "Usual", "Large", "Fastest peer", "vs stock", "First call", "Memory"]
MARKERS = {"small": ".", "usual": "o", "large": "+"}


def row(work, through, figures, ours, peers, stock=None):
    """Plain data that compares one contender with the fastest of `peers`, and with `stock`."""
    mine = figures[ours]
    best = {size: min(peers, key=lambda peer: figures[peer].seconds[size]) for size in mine.seconds}
    return {
        "work": work,
        "through": through,
        "seconds": mine.seconds,
        "ratios": {size: figures[peer].seconds[size] / mine.seconds[size] for size, peer in best.items()},
        "peer": best["usual"],
        "stock": stock and figures[stock].seconds["usual"] / mine.seconds["usual"],
        "start": [figures[name].start for name in dict.fromkeys([ours, stock or best["usual"], best["usual"]])],
        "memory": [mine.memory["large"], figures[stock or best["usual"]].memory["large"]],
    }


def duration(seconds):
    scale, unit = next((pair for pair in ((1, "s"), (1e-3, "ms")) if seconds >= 0.9995 * pair[0]), (1e-6, "us"))
    return f"{seconds / scale:.3g} {unit}"


def two_digits(seconds):
    return f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}"


def _ratio(ratio):
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def _line(cells):
    return "| " + " | ".join(cells) + " |"


def table_row(row):
    times = [f"{duration(row['seconds'][s])}, {_ratio(row['ratios'][s])}" for s in MARKERS]
    start = " / ".join(two_digits(seconds["usual"]) for seconds in row["start"])
    memory = "" if None in row["memory"] else " / ".join(f"{n_bytes / 1e6:.0f}" for n_bytes in row["memory"])
    return _line(
        [row["work"], row["through"], *times, row["peer"], _ratio(row["stock"]) if row["stock"] else "", start, memory]
    )


def by_interface(rows):
    return {through: [row for row in rows if row["through"] == through] for through in (row["through"] for row in rows)}


def table(rows):
    lines = [_line(COLUMNS), "|" + "---|" * len(COLUMNS)]
    for through, group in by_interface(rows).items():
        means = [[row["ratios"][size] for row in group] for size in MARKERS]
        cells = [f"**{_ratio(geometric_mean(ratios))}**" for ratios in means]
        lines += [*map(table_row, group), _line(["**Geometric mean**", through, *cells, "", "", "", ""])]
    return "\n".join(lines) + "\n"


def draw_chart(rows, path):
    from matplotlib.figure import Figure

    groups = by_interface(rows)
    figure = Figure((8, 0.8 + 0.3 * len(groups) + 0.14 * len(rows)), layout="constrained")
    panels = figure.subplots(
        len(groups), sharex=True, squeeze=False, height_ratios=[len(g) + 1 for g in groups.values()]
    )
    for (axes,), (through, group) in zip(panels, groups.items(), strict=True):
        axes.axvspan(0, 1, color="0.93")
        axes.axvline(2, color="0.6", linestyle=":")
        for size, marker in MARKERS.items():
            ratios = [row["ratios"][size] for row in group]
            axes.plot(ratios, range(len(group)), marker, label=size, markersize=5)
        axes.set_yticks(range(len(group)), [row["work"].replace("`", "") for row in group], fontsize=7)
        axes.set(xscale="log", ylim=(len(group), -1))
        axes.set_title(through.replace("`", ""), loc="left", fontsize=9)
        axes.grid(axis="y", color="0.9")
    axes.set_xticks([0.1, 0.25, 0.5, 1, 2, 4, 10, 40], ["0.1", "0.25", "0.5", "1", "2", "4", "10", "40"])
    axes.set_xlabel("Speed, as a multiple of the fastest peer's. Shaded: ofg is slower.")
    panels[0, 0].legend(loc="upper left", fontsize=8)
    figure.savefig(path, dpi=100)
