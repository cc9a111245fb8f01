"""Translates standard five-field cron expressions to the six-field form of Kubeflow's scheduler."""

import itertools
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from trainer_module.errors import ConfigError

CRON_ALIASES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_FIELD_COUNT = 5
_WEEKDAY_INDEX = 4
_PREVIEW_COUNT = 3


def translate_cron(expression: str, now: datetime | None = None) -> tuple[str, list[datetime]]:
    """Returns Kubeflow's form of `expression`, and the next three times after `now` that it fires, in UTC.

    Kubeflow's first field is seconds, and it would silently read five fields as starting there. It also rejects 7 for
    Sunday. Raises ConfigError for an invalid expression, or one that Kubeflow does not support.
    """
    fields = CRON_ALIASES.get(expression.strip(), expression).split()
    try:
        if len(fields) != _FIELD_COUNT:
            raise CronSimError("it needs five fields: minute, hour, day, month and weekday")
        schedule = CronSim(" ".join(fields), now or datetime.now(UTC))
        if min(schedule.days) < 0 or not all(isinstance(weekday, int) for weekday in schedule.weekdays):
            raise CronSimError("Kubeflow does not support L or #")
    except CronSimError as error:
        raise ConfigError(
            f'--cron "{expression}": {error}.', remedy='For 03:00 UTC on weekdays, use "0 3 * * 1-5".'
        ) from error
    if "7" in fields[_WEEKDAY_INDEX] and not fields[_WEEKDAY_INDEX].startswith("*"):
        weekdays = {weekday % 7 for weekday in schedule.weekdays if isinstance(weekday, int)}
        fields[_WEEKDAY_INDEX] = ",".join(map(str, sorted(weekdays)))
    return " ".join(["0", *fields]), list(itertools.islice(schedule, _PREVIEW_COUNT))
