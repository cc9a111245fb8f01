"""One of `train.workers` processes, which TF_CONFIG identifies. They leave the trained weights in the checkpoints.

python -m components.candidate.worker WORKER_SPEC_AS_JSON
"""

import os
import sys
from typing import NoReturn

from components.candidate.worker_job import PERMANENT_FAILURE_EXIT_CODE, WorkerSpec
from trainer_module.errors import VisiongateError, summarize_exception
from trainer_module.utils import console


def _train_to_checkpoints(spec_json: str) -> None:
    from trainer_module.training.hardware import start_multi_worker_strategy

    start_multi_worker_strategy()

    from components.candidate.training import build_training_job
    from components.examples import Examples
    from trainer_module.fit import fit_checkpoints

    spec = WorkerSpec.model_validate_json(spec_json)
    examples = Examples(spec.examples_directory)
    job = build_training_job(
        spec.settings, examples, spec.transform_directory, spec.checkpoint_directory, spec.cache_directory
    )
    fit_checkpoints(job, spec.warm_start_directory)


def _run_worker() -> NoReturn:
    """Prints only progress and the error, because the Trainer relays this process's output."""
    console.terminal = sys.stdout
    with open(os.devnull, "w") as null_file:
        os.dup2(null_file.fileno(), sys.stderr.fileno())
    exit_code = 0
    try:
        _train_to_checkpoints(sys.argv[1])
    except VisiongateError as error:
        console.print_message(" ".join(str(error).split()))
        exit_code = PERMANENT_FAILURE_EXIT_CODE
    except Exception as error:  # Such as the loss of another worker.
        console.print_message(f"  {type(error).__name__}: {summarize_exception(error)}")
        exit_code = 1
    os._exit(exit_code)  # TensorFlow's shutdown would wait for workers that have already exited.


if __name__ == "__main__":
    _run_worker()
