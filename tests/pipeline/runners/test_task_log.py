import io

from hypothesis import given
from hypothesis import strategies as st

from pipeline.runners.kubeflow.task_log import TaskStatus, parse_task_log, print_task_start, print_task_status
from trainer_module.utils import console


@given(st.text())
def test_status_survives_the_log_among_the_launchers_lines(error):
    status = TaskStatus(error=error, exit_code=2)
    log = io.StringIO()
    with console.redirect_progress(log):
        print_task_start("data")
        console.print_message("Ingest 1 s")
        print_task_status(status)
    assert parse_task_log(f"launcher\n{log.getvalue()}launcher\n") == (["Starting task data", "Ingest 1 s"], status)


def test_incomplete_line_is_withheld():
    assert parse_task_log('Starting task data\nTask status: {"exit') == (["Starting task data"], None)
    assert parse_task_log("launcher\n") == ([], None)
