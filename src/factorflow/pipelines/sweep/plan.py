"""A sweep's first steps: ingest its source, expand its grid into fits, and pack those into batches."""

import logging
from typing import Any

from factorflow.errors import InvalidInputError
from factorflow.models.base import Model
from factorflow.models.registry import load_model_class
from factorflow.pipelines.ingest import ingest_sources
from factorflow.pipelines.sweep.settings import SweepSettings, deduplicate_candidates, format_label
from factorflow.workspace.documents import Candidate, FitTask, SweepPlan
from factorflow.workspace.run_directory import RunDirectory, define_step
from factorflow.workspace.settings import TrainSettings

MAX_FITS_PER_BATCH = 20
MAX_RATINGS_PER_BATCH = 10_000_000
"""Summed over the batch's fits. The setting `fits_per_task` overrides both limits."""
MAX_FULL_BATCHES = 500
"""A batch may be half full, and Airflow maps a task at most 1,024 times."""
log = logging.getLogger(__name__)


def ingest_for_sweep(run: RunDirectory, settings: SweepSettings, run_settings: TrainSettings) -> None:
    """Stores `settings`, and ingests with `run_settings`: `settings.to_run_settings()` plus credentials."""
    run.sweep_settings.write(settings.dump_redacted())
    ingest_sources(run, run_settings, "sweep", settings.to_mlflow_params())


def read_sweep_settings(run: RunDirectory) -> SweepSettings:
    """Returns the redacted settings that `ingest_for_sweep` stored."""
    return SweepSettings.from_values(**run.sweep_settings.read())


@define_step("plan")
def plan_sweep(run: RunDirectory) -> SweepPlan:
    """Builds, stores and returns the plan. Each of its batches becomes one Spark job."""
    settings, data = read_sweep_settings(run), run.data_summary.read()
    grid, ratios = settings.build_grid(), settings.list_ratios()
    candidates = grid.list_candidates()
    if not data.has_ratings:
        if "none" in grid.rankers or settings.choose_by == "mae":
            raise InvalidInputError(
                "The source has no rating values, so only rankers can be compared. Sweep with --ranker all."
            )
        candidates = deduplicate_candidates(map(_drop_rating_model, candidates))
    max_fit_count = min(MAX_FITS_PER_BATCH, MAX_RATINGS_PER_BATCH // data.counts["ratings"])
    batch_size = settings.fits_per_task or max_fit_count // (settings.folds or 1)
    batches = pack_batches(group_fits(candidates, ratios), batch_size)
    plan = SweepPlan(candidates, batches, settings.choose_by or ("mae" if data.has_ratings else "ndcg"))
    run.sweep_plan.write(plan)
    log.info("%s points from %s fits", len(candidates) * len(ratios), len(plan.fits))
    return plan


def _drop_rating_model(candidate: Candidate) -> Candidate:
    params = {name: value for name, value in candidate.params.items() if name.startswith("ranker")}
    explicit_settings = {name: params[name] for name in candidate.explicit_settings if name in params}
    return Candidate(explicit_settings, params | {"model": "none"})


def group_fits(candidates: list[Candidate], ratios: list[float | None]) -> list[list[FitTask]]:
    """Returns a group of fits for each candidate, or for each set of candidates that share a decomposition.

    A group has a fit for each of `ratios`, and a validation fit at the largest, which is closest to the
    production model's data. That fit is first, so that the time to load the kernels counts for no point.
    """
    indices_by_key: dict[str, list[int]] = {}
    for index, candidate in enumerate(candidates):
        key = candidate.explicit_settings | {"k": None} if _shares_decomposition(candidate) else index
        indices_by_key.setdefault(repr(key), []).append(index)
    stages = [(ratios[-1], True), *((ratio, False) for ratio in ratios)]
    return [
        [
            FitTask(fit_index, sorted(indices, key=lambda i: candidates[i].params.get("k") or 0), *stage)
            for fit_index, stage in enumerate(stages, start=group_index * len(stages))
        ]
        for group_index, indices in enumerate(indices_by_key.values())
    ]


def _shares_decomposition(candidate: Candidate) -> bool:
    settings = candidate.explicit_settings
    return "k" in settings and load_model_class(settings["model"]).fit_each_k is not Model.fit_each_k


def pack_batches(groups: list[list[FitTask]], batch_size: int) -> list[list[FitTask]]:
    """Packs the fits in order, and splits only a group that is larger than a batch.

    `batch_size` is increased if it would give more than `MAX_FULL_BATCHES` batches.
    """
    batch_size = max(batch_size, -(-sum(map(len, groups)) // MAX_FULL_BATCHES))
    batches: list[list[FitTask]] = [[]]
    for group in groups:
        for start in range(0, len(group), batch_size):
            chunk = group[start : start + batch_size]
            if len(batches[-1]) + len(chunk) > batch_size:
                batches.append([])
            batches[-1] += chunk
    return batches


def get_point_values(plan: SweepPlan, candidate_index: int, train_ratio: float | None) -> dict[str, Any]:
    """Returns the settings that distinguish one point of the grid from the others."""
    return plan.candidates[candidate_index].explicit_settings | {"train_ratio": train_ratio}


def format_batch_label(plan: SweepPlan, fits: list[FitTask]) -> str:
    """Returns one label for all the points of `fits`, such as `svd k=5,20 train_ratio=0.8`."""
    ordered = sorted(fits, key=lambda fit: fit.train_ratio or 0)
    return format_label(
        *(
            get_point_values(plan, index, fit.train_ratio)
            for fit in ordered
            for index in fit.candidate_indices
        )
    )
