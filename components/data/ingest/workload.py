"""Decides whether decoding a set of images is cheaper than starting a process pool, which takes about 2 s."""

import os
from collections.abc import Sequence

from PIL import ImageFile

from components.data.images.codec import (
    ImageTooLargeError,
    NotAnImageError,
    UnreadableImageError,
    estimate_decode_memory,
)
from components.data.sources.records import ImageRecord, read_file_range

MAX_IN_PROCESS_IMAGES = 4096
MAX_IN_PROCESS_FILE_BYTES = 16 << 20
MAX_IN_PROCESS_DECODED_BYTES = 128 << 20


def can_decode_in_process(records: Sequence[ImageRecord], short_side: int) -> bool:
    """Returns whether `records` are within all three MAX_IN_PROCESS limits, in total.

    File size alone is not enough, because a small file can decompress to gigabytes. Headers are read only after the
    count and the file sizes have passed, so a large data set costs at most MAX_IN_PROCESS_IMAGES `stat` calls.
    """
    # A host application may have set this Pillow global. Worker processes have the default, and reject truncated files.
    if len(records) > MAX_IN_PROCESS_IMAGES or ImageFile.LOAD_TRUNCATED_IMAGES:
        return False
    readable_records = [record for record in records if not record.listing_error]
    try:
        if sum(map(_get_file_bytes, readable_records)) > MAX_IN_PROCESS_FILE_BYTES:
            return False
        decoded_bytes = 0
        for record in readable_records:
            data = read_file_range(record.file, record.offset, record.length)
            if not _has_reliable_header(data):
                return False
            decoded_bytes += _estimate_decoded_bytes(data, short_side)
            if decoded_bytes > MAX_IN_PROCESS_DECODED_BYTES:
                return False
    except (OSError, UnreadableImageError):  # The cost is unknown. A worker reads the file again and reports the error.
        return False
    return True


def _get_file_bytes(record: ImageRecord) -> int:
    return record.length if record.length >= 0 else os.path.getsize(record.file)


def _has_reliable_header(data: bytes) -> bool:
    """Returns False for TIFF, AVIF and HEIF, whose tiles or frames can be far larger than the declared image."""
    return not data.startswith((b"II", b"MM")) and data[4:8] != b"ftyp"


def _estimate_decoded_bytes(data: bytes, short_side: int) -> int:
    try:
        return estimate_decode_memory(data, short_side, {})
    except (NotAnImageError, ImageTooLargeError):  # The decoder also rejects these before it allocates pixels.
        return 0
