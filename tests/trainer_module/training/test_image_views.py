import numpy as np

from trainer_module.training.image_views import ImageView, list_augmented_views

SQUARE = np.arange(9).reshape(1, 3, 3, 1)
IDENTITY = ImageView(0, 0, False)


def test_list_augmented_views_uses_only_the_enabled_augmentations():
    assert list_augmented_views(use_flips=False, shift_pixels=0) == [IDENTITY]
    assert list_augmented_views(use_flips=True, shift_pixels=0) == [IDENTITY, ImageView(0, 0, True)]
    shifted_views = list_augmented_views(use_flips=False, shift_pixels=2)
    assert shifted_views[0] == IDENTITY
    assert len(shifted_views) == 7
    assert not any(view.is_mirrored for view in shifted_views)


def test_apply_to_shifts_and_mirrors():
    np.testing.assert_array_equal(IDENTITY.apply_to(SQUARE), SQUARE)
    assert ImageView(1, 0, True).apply_to(SQUARE).squeeze().tolist() == [[2, 1, 0], [2, 1, 0], [5, 4, 3]]
