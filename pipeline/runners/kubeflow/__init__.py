"""Compiles, submits and executes the graph on Kubeflow Pipelines."""
