"""Uses a release outside the pipeline: prediction, evaluation, drift monitoring and export."""
