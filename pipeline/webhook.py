"""Posts each run's result to a webhook. The URL is a secret, so no message or log record contains any part of it."""

import html
import logging
import os
import queue
import threading
from typing import Any

from components.report.run_result import RunResult
from trainer_module.errors import VisiongateError
from trainer_module.utils import console

WEBHOOK_VARIABLE = "VISIONGATE_WEBHOOK"
_TIMEOUT_SECONDS = 10
_MAX_TEXT_LENGTH = 3000
_MAX_REASONS_IN_TEXT = 3
_THREAD_NAME = "visiongate-webhook"
_URL_LOGGER_NAMES = ("urllib3.connection", "urllib3.connectionpool", "urllib3.poolmanager", "urllib3.util.retry")


class WebhookNotifier:
    """Posts JSON with a Slack-compatible `text` field. A failed request prints a warning, and never raises."""

    def __init__(self, webhook: str | None, model_name: str) -> None:
        """`webhook` is `notify.webhook`: a URL, $NAME for a variable that holds one, or None for WEBHOOK_VARIABLE."""
        self._model_name = model_name
        self._variable_name = None
        if webhook and webhook.startswith("$"):
            self._variable_name = webhook.strip("${}")
            self._url = os.environ.get(self._variable_name)
        else:
            self._url = webhook or os.environ.get(WEBHOOK_VARIABLE)

    def send_result(self, result: RunResult) -> None:
        """Posts `result`, without the paths of its findings."""
        status = result.status.replace("_", " ")
        reasons = " ".join(result.reasons[:_MAX_REASONS_IN_TEXT])
        serving_status = f"Version {result.version} is serving." if result.version else "Nothing is serving."
        text = f"{result.name}: {status}. {reasons} {serving_status} {result.next_step}"
        findings = [finding.model_dump(include={"kind", "message", "refuses"}) for finding in result.findings]
        self._send_message(text, result.model_dump(mode="json") | {"findings": findings})

    def send_failure(self, error: BaseException, run_id: str | None = None) -> None:
        """Posts the status "failed", with the first line of `error` as the reason."""
        message = str(error) if isinstance(error, VisiongateError | OSError) else f"{type(error).__name__}: {error}"
        reason = message.strip().partition("\n")[0]
        if self._url:
            reason = reason.replace(self._url, "the webhook")
        fields = {"status": "failed", "name": self._model_name, "run_id": run_id, "reasons": [reason]}
        self._send_message(f"{self._model_name}: failed. {reason}", fields)

    def _send_message(self, text: str, fields: dict[str, Any]) -> None:
        if not self._url:
            if self._variable_name:
                console.print_message(
                    f"The webhook was not notified, because the variable {self._variable_name} is not set."
                )
            return
        # Slack would parse <...> in a class name as a link or a mention.
        escaped_text = html.escape(text[:_MAX_TEXT_LENGTH], quote=False)
        failure_cause = _post_with_deadline(self._url.strip(), {"text": escaped_text} | fields)
        if failure_cause:
            console.print_message(
                f"The webhook was not notified, because {failure_cause}. The run's result is unaffected."
            )


def _post_with_deadline(url: str, payload: dict[str, Any]) -> str:
    """Posts `payload` as JSON, and returns the cause of a failure or "". It returns within `_TIMEOUT_SECONDS`.

    The timeout of requests applies to each socket operation and not to DNS, so the request runs on a daemon thread.
    """
    import requests

    failure_causes: queue.SimpleQueue[str] = queue.SimpleQueue()

    def post_payload() -> None:
        try:
            with requests.post(
                url, json=payload, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True
            ) as response:
                is_success = 200 <= response.status_code < 300
                failure_causes.put("" if is_success else f"the server returned HTTP {response.status_code}")
        except Exception as error:  # An uncaught exception would print the URL.
            failure_causes.put(f"the request raised {type(error).__name__}")

    for logger_name in _URL_LOGGER_NAMES:
        logging.getLogger(logger_name).addFilter(_is_from_other_thread)
    threading.Thread(target=post_payload, name=_THREAD_NAME, daemon=True).start()
    try:
        return failure_causes.get(timeout=_TIMEOUT_SECONDS)
    except queue.Empty:
        return f"the request timed out after {_TIMEOUT_SECONDS} seconds"


def _is_from_other_thread(record: logging.LogRecord) -> bool:
    """A logging filter that drops only the records of the webhook's request, which contain its URL."""
    return threading.current_thread().name != _THREAD_NAME
