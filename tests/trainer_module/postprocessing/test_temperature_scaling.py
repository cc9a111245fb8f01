import numpy as np
import pytest
from scipy import special

from trainer_module.postprocessing.calibration import fit_temperature


def test_fit_temperature_recovers_logit_scale():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 5)) * 2
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits * 3, labels) == pytest.approx(3, rel=0.07)


def test_fit_temperature_bounds_confidence_when_all_predictions_are_correct():
    logits = np.eye(2)[[0, 1] * 5] * 4
    assert special.softmax(logits[0] / fit_temperature(logits, logits.argmax(1))).max() < 0.97
