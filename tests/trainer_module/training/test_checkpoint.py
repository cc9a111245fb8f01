import keras
import numpy as np

from components.promotion.creation_proofs import is_checkpoint
from tests.helpers import make_epoch_summary
from trainer_module.training.checkpoint import Checkpoint


def test_saved_checkpoint_is_restored_and_recognized_by_cleanup(tmp_path):
    variable = keras.Variable([1.0, 2.0])
    checkpoint = Checkpoint(tmp_path / "phase-0.npz", [variable])
    assert checkpoint.restore() == ([], [])
    checkpoint.save([make_epoch_summary()], [np.array([3.0])])
    variable.assign([0.0, 0.0])

    history, best_weights = checkpoint.restore()
    assert variable.numpy().tolist() == [1, 2]
    assert history == [make_epoch_summary()]
    np.testing.assert_array_equal(best_weights, [[3.0]])
    assert is_checkpoint(checkpoint.path)
