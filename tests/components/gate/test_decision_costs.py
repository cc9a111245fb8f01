import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer_module.postprocessing.decision import Decision


@given(st.integers(0, 1000))
def test_select_labels_minimizes_expected_cost(seed):
    rng = np.random.default_rng(seed)
    classes = list("abcd")
    costs = {label: {predicted: rng.random() * 9 for predicted in rng.choice(classes, 2)} for label in "bd"}
    decision = Decision(weights={"a": 3, "b": 2}, costs=costs)
    probabilities = rng.dirichlet(np.ones(4), 20)
    cost_matrix = [[decision.get_cost(label, predicted) for predicted in classes] for label in classes]
    expected_labels = [classes[index] for index in (probabilities @ cost_matrix).argmin(1)]
    assert list(decision.select_labels(classes, probabilities)) == expected_labels
