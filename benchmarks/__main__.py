"""Runs benchmark suites in sequence, and prints one JSON line for each result. Use an idle machine."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import cluster, inference, interfaces, pretrained, speed
from benchmarks.audit import measure_audit_recall
from benchmarks.gate_holds import run_class_decay_scenario, run_hold_scenarios
from benchmarks.gate_nights import run_nightly_scenarios, run_rare_class_scenario
from benchmarks.gate_replay import measure_gate_on_photos
from benchmarks.gate_simulation import measure_gate_error_rates
from benchmarks.gate_year import measure_bad_releases, measure_yearly_regret
from benchmarks.growth import measure_growth
from benchmarks.latency import measure_all_kinds
from benchmarks.listing import measure_source_listing
from benchmarks.measure import BenchmarkConfig
from benchmarks.serve_load import measure_worst_case_load

SUITES = {
    "fastai": pretrained.measure_fastai_baseline,
    "photo-recipes": pretrained.measure_photo_recipes,
    "nights": pretrained.measure_incremental_run,
    "nights-tenfold": pretrained.measure_tenfold_incremental_run,
    "baseline": speed.measure_keras_baseline,
    "fast": speed.measure_fast_recipe,
    "accurate": speed.measure_accurate_recipe,
    "finetuned": speed.measure_finetune_recipe,
    "overhead": speed.measure_pipeline_overhead,
    "scale": speed.measure_run_scaling,
    "check-scale": speed.measure_check_scaling,
    "photos": speed.measure_phone_photo_run,
    "interfaces": interfaces.measure_commands,
    "latency": measure_all_kinds,
    "serve-load": measure_worst_case_load,
    "vgg": interfaces.measure_vgg_recipe,
    "audit": measure_audit_recall,
    "gate": measure_gate_error_rates,
    "gate-year": measure_yearly_regret,
    "gate-bad-models": measure_bad_releases,
    "gate-holds": run_hold_scenarios,
    "gate-decay": run_class_decay_scenario,
    "gate-replay": measure_gate_on_photos,
    "gate-nights": run_nightly_scenarios,
    "rare-class": run_rare_class_scenario,
    "listing": measure_source_listing,
    "crowd-labels": inference.measure_crowd_label_audit,
    "planted-labels": inference.measure_synthetic_label_audit,
    "production": inference.measure_drift_detection,
    "edge": inference.measure_edge_exports,
    "predict-scale": inference.measure_inference_scaling,
    "growth": measure_growth,
    "bucket": cluster.measure_bucket_ingest,
    "dask": cluster.measure_dask_scaling,
}


def parse_absolute_path(text: str) -> Path:
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=f"any of {', '.join(SUITES)}; by default, all")
    for option, is_required, description in (
        ("--cifar", True, "CIFAR-10 as {train,test}/CLASS/*.jpg"),
        ("--photos", True, "photos as {train,val,test}/CLASS/*"),
        ("--baselines", True, "the directory of the baseline scripts"),
        ("--duplicates", False, "a CSV of test,train paths that people judged to be duplicates"),
        ("--noisy", False, "a manifest of CIFAR-10 with some wrong labels, such as CIFAR-10N's"),
        ("--foreign", False, "out-of-distribution photos, as SPLIT/CLASS/*.jpg"),
        ("--fashion", False, "the directory of Fashion-MNIST's IDX files"),
        ("--keep", False, "leave the workspaces in this directory"),
    ):
        parser.add_argument(option, type=parse_absolute_path, required=is_required, help=description)
    parser.add_argument("--bucket", help="the URL of a copy of CIFAR-10 in a bucket")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    for suite_name in arguments.suites:
        with tempfile.TemporaryDirectory() as temporary_directory:
            scratch_directory = Path(arguments.keep or temporary_directory, suite_name).absolute()
            scratch_directory.mkdir(parents=True)
            config = BenchmarkConfig(
                arguments.cifar,
                arguments.photos,
                arguments.baselines,
                scratch_directory,
                arguments.duplicates,
                arguments.noisy,
                arguments.foreign,
                arguments.bucket,
                arguments.fashion,
            )
            for result in SUITES[suite_name](config):
                print(json.dumps({"suite": suite_name} | result), flush=True)


if __name__ == "__main__":
    main()
