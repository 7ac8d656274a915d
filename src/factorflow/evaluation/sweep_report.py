"""The report of a sweep: its plots and its HTML page.

Each plot varies one or two settings, and fixes the others at the values with the best validation score.
"""

from base64 import b64encode
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from factorflow.evaluation.plots import ACCENT_COLOUR, MUTED_COLOUR, create_axes, render_png
from factorflow.evaluation.sweep_result import CRITERIA, Criterion, SweepResult, TrialResult

MAX_AXIS_LABELS = 12


class Plot(NamedTuple):
    file: str
    caption: str
    png: bytes


def render_sweep_plots(result: SweepResult) -> list[Plot]:
    """Renders the plots of each criterion that every trial has, starting with the sweep's own criterion."""
    if not result.candidates:
        return []
    criteria = [
        criterion
        for criterion in CRITERIA.values()
        if all(criterion.metric in trial.metrics for trial in result.trials)
    ]
    return [
        Plot(f"{criterion.metric}_{name}.png", caption, render_png(_add_caption(axes, caption)))
        for criterion in sorted(criteria, key=lambda criterion: criterion != result.criterion)
        for name, caption, axes in _draw_plots(result, criterion)
    ]


def _add_caption(axes: Any, caption: str) -> Any:
    axes.figure.supxlabel(caption, fontsize=9, color="#52606d", parse_math=False, wrap=True)
    return axes


def _draw_plots(result: SweepResult, criterion: Criterion) -> Iterator[tuple[str, str, Any]]:
    """Yields the name, the caption and the axes of each plot of `criterion`."""
    best_trials = [candidate.trial for candidate in result.select_best_per_model()]
    if len(best_trials) > 1:
        caption = "Each model at its best settings in the grid. Blue models are Pareto-optimal."
        yield "against_time", caption, _plot_by_time(best_trials, criterion)
    for name in sorted(result.varied_settings, key=lambda name: name == "k"):
        if not (trials := _select_trials_varying(result, name)):
            continue
        fixed_settings = " ".join(word for word in trials[0].label.split() if not word.startswith(f"{name}="))
        max_ratio = result.winner.trial.ratio
        if name != "k":
            max_ratio_trials = [trial for trial in trials if trial.ratio == max_ratio]
            yield (
                f"by_{name}",
                fixed_settings + (f", at ratio {max_ratio:.4g}" if max_ratio else ""),
                _plot_by_setting(max_ratio_trials, name, criterion),
            )
            continue
        yield "by_k", fixed_settings, _plot_by_k(trials, criterion)
        if len({trial.ratio for trial in trials}) > 1:
            yield "heat_map", fixed_settings, _plot_heat_map(trials, criterion)
    if len({trial.ratio for trial in result.trials}) > 1:
        lines = [
            [trial for trial in result.trials if trial.candidate == best.candidate] for best in best_trials
        ]
        caption = best_trials[0].label if len(best_trials) == 1 else "Each model at its best settings."
        yield "by_train_ratio", caption, _plot_by_ratio(lines, criterion)


def _select_trials_varying(result: SweepResult, name: str) -> list[TrialResult]:
    """Returns the trials that differ only in the setting `name` and in ratio from one candidate.

    That candidate is the best one for which the sweep has several values of `name`.
    """
    for candidate in result.candidates:
        if name in candidate.trial.settings:
            trials = [
                trial for trial in result.trials if trial.has_same_settings_except(name, candidate.trial)
            ]
            if len({trial.candidate for trial in trials}) > 1:
                return trials
    return []


def _create_metric_axes(criterion: Criterion, title: str, x_label: str) -> Any:
    direction = "lower" if criterion.sign > 0 else "higher"
    return create_axes(
        f"{criterion.title} {title}", x_label, f"held-out {criterion.title} ({direction} is better)"
    )


def _get_metric_values(
    trials: list[TrialResult], criterion: Criterion
) -> tuple[list[float], list[float] | None]:
    """Returns each trial's metric, and the standard deviations over folds or None without folds."""
    deviations = [trial.metrics.get(f"{criterion.metric}_std", 0) for trial in trials]
    return [trial.metrics[criterion.metric] for trial in trials], deviations if any(deviations) else None


def _plot_by_setting(trials: list[TrialResult], name: str, criterion: Criterion) -> Any:
    axes = _create_metric_axes(criterion, f"by {name}", name)
    values, deviations = _get_metric_values(trials, criterion)
    best = np.argmin(criterion.sign * np.array(values))
    colours = [ACCENT_COLOUR if index == best else MUTED_COLOUR for index in range(len(trials))]
    bars = axes.bar(
        [str(trial.settings[name]) for trial in trials], values, 0.6, yerr=deviations, color=colours
    )
    if len(trials) <= MAX_AXIS_LABELS:
        axes.bar_label(bars, fmt="%.4f", padding=2, fontsize=9)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(MAX_AXIS_LABELS // 2, integer=True))
    axes.margins(y=0.08)
    return axes


def _plot_by_k(trials: list[TrialResult], criterion: Criterion) -> Any:
    axes = _create_metric_axes(criterion, "against k", "k")
    ratios = sorted({trial.ratio or 1 for trial in trials})
    colours = colormaps["viridis"](np.linspace(0.88, 0, len(ratios))) if len(ratios) > 1 else [ACCENT_COLOUR]
    for index, (ratio, colour) in enumerate(zip(ratios, colours, strict=True)):
        line = sorted(
            (trial for trial in trials if (trial.ratio or 1) == ratio), key=lambda trial: trial.settings["k"]
        )
        name = f"{ratio:.4g}" if index % -(-len(ratios) // MAX_AXIS_LABELS) == 0 else None
        ks = [trial.settings["k"] for trial in line]
        axes.errorbar(
            ks, *_get_metric_values(line, criterion), color=colour, marker="o", markersize=4, label=name
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    if len(ratios) > 1:
        axes.legend(title="ratio", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return axes


def _plot_by_ratio(lines: list[list[TrialResult]], criterion: Criterion) -> Any:
    axes = _create_metric_axes(criterion, "against the training ratio", "training ratio")
    for index, line in enumerate(lines):
        ratios, marker = [trial.ratio for trial in line], "os^D"[index // 10 % 4]
        axes.plot(
            ratios,
            _get_metric_values(line, criterion)[0],
            marker=marker,
            markersize=4,
            label=line[0].algorithm,
        )
    if len(lines) > 1:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
    return axes


def _plot_heat_map(trials: list[TrialResult], criterion: Criterion) -> Any:
    ks = sorted({trial.settings["k"] for trial in trials})
    ratios = sorted({trial.ratio or 1 for trial in trials})
    cells = np.full((len(ratios), len(ks)), np.nan)
    for trial in trials:
        cells[ratios.index(trial.ratio or 1), ks.index(trial.settings["k"])] = trial.metrics[criterion.metric]
    axes = create_axes(f"Held-out {criterion.title} by k and training ratio", "k", "training ratio")
    axes.grid(False)
    palette = "Blues_r" if criterion.sign > 0 else "Blues"  # darker is better
    image = axes.imshow(cells, palette, aspect="auto", origin="lower")
    axes.figure.colorbar(image)
    for axis, values in ((axes.xaxis, ks), (axes.yaxis, ratios)):
        ticks = range(0, len(values), -(-len(values) // MAX_AXIS_LABELS))
        axis.set_ticks(ticks, [f"{values[index]:g}" for index in ticks])
    if max(cells.shape) <= MAX_AXIS_LABELS:
        for (row, column), value in np.ma.ndenumerate(np.ma.masked_invalid(cells)):
            text_colour = "white" if np.mean(image.to_rgba(value)[:3]) < 0.55 else "black"
            axes.text(column, row, f"{value:.3f}", ha="center", va="center", fontsize=8, color=text_colour)
    return axes


def _plot_by_time(trials: list[TrialResult], criterion: Criterion) -> Any:
    axes = _create_metric_axes(criterion, "against time", "seconds to fit and predict")
    trials = sorted(trials, key=lambda trial: trial.metrics["seconds"])
    seconds = [trial.metrics["seconds"] for trial in trials]
    values, deviations = _get_metric_values(trials, criterion)
    costs = criterion.sign * np.array(values)
    is_pareto_optimal = costs == np.minimum.accumulate(costs)
    axes.errorbar(seconds, values, deviations, fmt="o", color=MUTED_COLOUR)
    pareto_front = np.array([seconds, values])[:, is_pareto_optimal]
    axes.plot(*pareto_front, "o", color=ACCENT_COLOUR, zorder=3)
    axes.figure.set_size_inches(8, 5.6)
    axes.set_xscale("log")
    axes.set_xlim(min(seconds) / 1.5, max(seconds) * 2.5)
    axes.xaxis.get_major_locator().set_params(subs=(1, 3))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    _label_points(axes, [trial.algorithm for trial in trials], list(zip(seconds, values, strict=True)))
    return axes


def _label_points(axes: Any, labels: list[str], points: list[tuple[float, float]]) -> None:
    """Annotates each of `points` with its label, at the first offset with the fewest overlaps."""
    axes.figure.draw_without_rendering()
    pixels = axes.transData.transform(points)
    label_boxes: list[Any] = []
    for label, point in zip(labels, points, strict=True):
        text = axes.annotate(label, point, (0, 0), textcoords="offset points", va="center", fontsize=9)
        overlap_counts = {}
        for y in (0, 7, -8, 14, -15):
            for x, alignment in ((6, "left"), (-6, "right")):
                text.set(position=(x, y), ha=alignment)
                box = text.get_window_extent().padded(1)
                covered_point_count = box.padded(4).count_contains(pixels)
                overlap_counts[x, y, alignment] = box.count_overlaps(label_boxes) + covered_point_count
        x, y, alignment = min(overlap_counts, key=overlap_counts.__getitem__)
        text.set(position=(x, y), ha=alignment)
        label_boxes.append(text.get_window_extent())


METRIC_TITLES = {"mae": "MAE", "rmse": "RMSE", "ndcg_at_10": "nDCG@10"}
MAX_TOP_CANDIDATES = 10


def render_sweep_page(result: SweepResult, plots: list[Plot]) -> str:
    """Renders `result` as one HTML page, with `plots` embedded and no scripts."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string((files(__package__) / "sweep_report.html").read_text("utf-8")).render(
        name=result.name,
        description=result.description,
        criterion=result.criterion,
        summary=result.format_summary() if result.candidates else [],
        trials=result.trials,
        candidate_count=len(result.candidates),
        models=result.select_best_per_model(),
        columns={
            name: title
            for name, title in METRIC_TITLES.items()
            if any(name in trial.metrics for trial in result.trials)
        },
        top_candidates=result.candidates[:MAX_TOP_CANDIDATES],
        plots=[(plot, b64encode(plot.png).decode()) for plot in plots],
        failed=[trial for trial in result.skipped_trials if trial.failed],
        skipped=[trial for trial in result.skipped_trials if not trial.failed],
    )
