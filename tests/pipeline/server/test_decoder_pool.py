import io
from contextlib import ExitStack

import pytest
from werkzeug.exceptions import BadRequest, ServiceUnavailable

from pipeline.server.decoder_pool import MEGABYTE, Decoder, DecoderPool, TieredDecoderPool
from pipeline.server.decoder_worker import DecodeOptions, RequestLimits, ResourceLimitError
from tests.helpers import encode_test_image, make_image
from tests.pipeline.server.helpers import (
    build_request_body,
    make_jpeg_with_repeated_scans,
    make_png_with_compressed_text,
    make_transparent_png,
)

SMALL_IMAGE = encode_test_image(make_image(0))
MEMORY_LIMIT_BYTES = 32 * MEGABYTE


@pytest.fixture(scope="module")
def tiered_pool():
    return TieredDecoderPool(32 * MEGABYTE)


def build_request_arguments(*encoded_images):
    body = build_request_body(*encoded_images)
    return io.BytesIO(body), len(body), DecodeOptions(256)


def count_images(is_columnar, images):
    return len(list(images))


def count_decoded_images(tiered_pool, *encoded_images):
    return tiered_pool.process_request(*build_request_arguments(*encoded_images), count_images)


@pytest.mark.parametrize(
    ("make_costly_image", "cpu_seconds", "expected_message"),
    [
        pytest.param(lambda: make_png_with_compressed_text(60), 60, "not enough memory", id="memory"),
        pytest.param(lambda: make_jpeg_with_repeated_scans(2000, 900), 0.02, "too much time", id="time"),
    ],
)
def test_decoder_recovers_after_exceeding_resource_limit(make_costly_image, cpu_seconds, expected_message):
    decoder = Decoder(RequestLimits(MEGABYTE, 4, MEMORY_LIMIT_BYTES, cpu_seconds), MEMORY_LIMIT_BYTES)
    with pytest.raises(ResourceLimitError, match=expected_message):
        count_images(*decoder.decode_request(*build_request_arguments(make_costly_image())))
    assert count_images(*decoder.decode_request(*build_request_arguments(SMALL_IMAGE))) == 1


def test_request_exceeding_tier_limits_succeeds_in_later_tier(tiered_pool):
    assert count_decoded_images(tiered_pool, *[SMALL_IMAGE] * 200) == 200


def test_truncated_image_is_reported_after_last_tier(tiered_pool):
    with pytest.raises(BadRequest, match="Image 1 cannot be read: .*truncated"):
        count_decoded_images(tiered_pool, SMALL_IMAGE, SMALL_IMAGE[:200])


def test_jpeg_with_too_many_scans_is_rejected(tiered_pool):
    with pytest.raises(BadRequest, match="1,000 scans"):
        count_decoded_images(tiered_pool, make_jpeg_with_repeated_scans(8, 2000))


def test_partially_consumed_request_does_not_affect_next_request(tiered_pool):
    multi_chunk_images = [encode_test_image(make_image(0, 300))] * 3
    for _ in range(2):
        tiered_pool.process_request(*build_request_arguments(*multi_chunk_images), lambda _, images: next(images))
    assert [count_decoded_images(tiered_pool, SMALL_IMAGE) for _ in range(2)] == [1, 1]


def test_busy_last_tier_blocks_only_large_requests(tiered_pool, monkeypatch):
    monkeypatch.setattr("pipeline.server.decoder_pool.QUEUE_TIMEOUT_SECONDS", 0.01)
    with tiered_pool.tiers[-1].acquire_decoder():
        assert count_decoded_images(tiered_pool, SMALL_IMAGE) == 1
        with pytest.raises(ServiceUnavailable):
            count_decoded_images(tiered_pool, make_transparent_png(8000, 6000))
        with pytest.raises(BadRequest, match="too large"):
            count_decoded_images(tiered_pool, make_transparent_png(20_000, 10_000))


def test_acquire_decoder_fails_at_max_pending_requests_despite_idle_decoder():
    limits = RequestLimits(MEGABYTE, 4, MEMORY_LIMIT_BYTES, cpu_seconds=1)
    pool = DecoderPool(limits, MEMORY_LIMIT_BYTES, decoder_count=2, max_pending_requests=1)
    with ExitStack() as stack:
        stack.enter_context(pool.acquire_decoder())
        with pytest.raises(ServiceUnavailable):
            stack.enter_context(pool.acquire_decoder())
