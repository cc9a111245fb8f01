"""Warns when the gate has kept a champion for a long time, although it is measurably behind or the data is held."""

from datetime import datetime

from components.gate.schemas import Evaluation

# Either this many days or this many comparisons without a release make a champion stale.
_MIN_STALE_NIGHTS = 14


def describe_stale_champion(evaluation: Evaluation, alpha: float, now: datetime) -> str | None:
    """Returns the warning for a candidate that was not released, or None. `alpha` is gate.alpha."""
    verdict = evaluation.verdict
    if not (evaluation.champion_released and verdict.overall and verdict.brier):
        return None
    day_count = (now - evaluation.champion_released).days
    comparison_count = verdict.try_number or 0
    if day_count >= _MIN_STALE_NIGHTS:
        period = f"for {day_count:,} days"
    elif comparison_count >= _MIN_STALE_NIGHTS:
        period = f"in {comparison_count:,} comparisons"
    else:
        return None

    if verdict.holds:  # The scores depend on the images that are in doubt.
        return f"Nothing has been released {period}, and nothing can be until the data is corrected or accepted."
    overall = verdict.overall
    sign = -1 if overall.metric == "cost" else 1
    is_ahead = sign * (overall.candidate - overall.champion) > 0
    if verdict.recent and verdict.recent.p_better <= alpha:
        comparison, images = verdict.recent, "recent test images"
    elif is_ahead and min(overall.p_better, verdict.brier.p_better) <= alpha:
        comparison, images = overall, "test images"
    else:
        return None
    score_format = ".3g" if comparison.metric == "cost" else ".1%"
    return (
        f"Nothing has been released {period}, and the champion is measurably behind: its "
        f"{comparison.metric.replace('-', ' ')} on {comparison.images:,} {images} is "
        f"{comparison.champion:{score_format}}, against the candidate's {comparison.candidate:{score_format}}."
    )
