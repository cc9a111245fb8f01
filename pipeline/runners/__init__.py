"""Executes the graph, locally on Beam or on Kubeflow Pipelines."""
