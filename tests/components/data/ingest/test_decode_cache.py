from components.data.ingest import decode_cache
from components.data.ingest.decode_cache import decode_with_cache
from tests.helpers import encode_test_image, make_image

IMAGE_DATA = encode_test_image(make_image(0, 500))


def decode_test_image(cache_directory):
    image = decode_with_cache(IMAGE_DATA, 256, cache_directory, {})
    return image.metadata, image.resized_image, image.thumbnail.tobytes()


def test_decode_with_cache_decodes_each_file_once(tmp_path, monkeypatch):
    expected_result = decode_test_image(tmp_path)
    monkeypatch.delattr(decode_cache, "decode_image")
    assert decode_test_image(tmp_path) == expected_result


def test_decode_with_cache_ignores_corrupt_entry(tmp_path):
    decode_test_image(tmp_path)
    (cache_file,) = tmp_path.glob("*/*")
    cache_file.write_bytes(cache_file.read_bytes()[:-50] + bytes(50))
    assert decode_test_image(tmp_path) == decode_test_image(None)


def test_decode_with_cache_tolerates_unwritable_directory(tmp_path):
    (tmp_path / "cache").touch()
    assert decode_test_image(tmp_path / "cache") == decode_test_image(None)
