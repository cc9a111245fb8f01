"""Runs under KFP's local runner and on Beam's worker processes: `make long-test`."""

from components.examples import Examples
from pipeline import load_config, run
from tests.e2e.kfp_local import run_spec
from tests.helpers import run_cli, run_cli_json, write_digit_directories

CONFIG = "recipe: dense\ndata: data\ntrain: {epochs: 2}\n"
COMPARED_FIELDS = {"status", "version", "test_accuracy", "counts", "reasons", "findings"}
MULTIPROCESS_ARGS = "[--direct_running_mode=multi_processing, --direct_num_workers=2]"


def test_three_runs_under_kfp_match_local_runner(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    mount_option = f"--set=kubeflow.mount_path={tmp_path}"
    run_cli("kubeflow", "compile", "config.yaml", mount_option, "--image=python", cwd=tmp_path)
    statuses = []
    for start, stop in ((0, 500), (0, 0), (500, None)):
        write_digit_directories(tmp_path / "data", "0123456789", start, stop)
        kfp_result = run_spec(tmp_path / "pipeline.yaml", tmp_path)
        local_result = run(load_config(tmp_path / "config.yaml", workspace=tmp_path / "local"))
        assert kfp_result.model_dump(include=COMPARED_FIELDS) == local_result.model_dump(include=COMPARED_FIELDS)
        statuses.append(kfp_result.status)
    # The later digits are by other writers, and the champion misclassifies their 1s, which is real drift, and ships.
    assert statuses == ["promoted", "unchanged", "promoted"]
    assert len(list(tmp_path.glob("kfp/**/report"))) == 3


def test_beam_worker_processes_match_single_process(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    write_digit_directories(tmp_path / "data", "0123456789")
    results = []
    for workspace, beam_args in (("single", "[]"), ("multiple", MULTIPROCESS_ARGS)):
        run_cli("run", "config.yaml", f"--workspace={workspace}", f"--set=beam_args={beam_args}", cwd=tmp_path)
        record = run_cli_json("models", "show", f"--workspace={workspace}", cwd=tmp_path)
        data_summary = Examples(next(tmp_path.glob(f"{workspace}/artifacts/ImageAudit/examples/*"))).summary()
        validation_losses = [epoch["validation_loss"] for epoch in record["training"]["history"]]
        results.append((data_summary, validation_losses, record["evaluation"]["metrics"]["classes"]))
    assert results[0] == results[1]
