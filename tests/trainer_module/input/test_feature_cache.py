from unittest import mock

import numpy as np

from trainer_module.input.feature_cache import FeatureCache


def compute_lengths(images):
    return np.array([[len(image), 1.5] for image in images], np.float32)


def test_get_or_compute_computes_each_image_once(tmp_path):
    compute = mock.Mock(wraps=compute_lengths)
    values = FeatureCache(tmp_path).get_or_compute([b"a", b"bb", b"a"], compute)
    assert values.tolist() == [[1, 1.5], [2, 1.5], [1, 1.5]]
    values = FeatureCache(tmp_path).get_or_compute([b"ccc", b"bb"], compute)
    assert values.tolist() == [[3, 1.5], [2, 1.5]]
    assert compute.call_args_list == [mock.call([b"a", b"bb"]), mock.call([b"ccc"])]


def test_get_or_compute_recomputes_the_values_of_a_corrupt_file(tmp_path):
    FeatureCache(tmp_path).get_or_compute([b"bb"], compute_lengths)
    (cache_path,) = tmp_path.iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-3] + bytes(3))
    compute = mock.Mock(wraps=compute_lengths)
    assert FeatureCache(tmp_path).get_or_compute([b"bb"], compute).tolist() == [[2, 1.5]]
    compute.assert_called_once_with([b"bb"])


def test_get_or_compute_succeeds_when_the_directory_is_unwritable(tmp_path):
    (tmp_path / "file").touch()
    assert FeatureCache(tmp_path / "file/cache").get_or_compute([b"a"], compute_lengths).tolist() == [[1, 1.5]]
