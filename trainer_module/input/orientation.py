"""Reads and applies the EXIF or XMP orientation of a JPEG, PNG or WebP file, with TensorFlow ops only."""

import tensorflow as tf

JPEG_SIGNATURE = b"\xff\xd8"
_PNG_SIGNATURE = b"\x89PNG"
_WEBP_SIGNATURE = b"RIFF"

# In RE2, \C matches any byte.
_METADATA_PATTERN = r"\C*(Exif\x00\x00|eXIf|EXIF|tiff:Orientation)\C*"
# The headers of the chunks that hold EXIF and XMP, with one alternative each for JPEG, PNG and WebP.
_EXIF_HEADER_PATTERN = r"^(?:\C{4}Exif\x00\x00|\C{4}eXIf|EXIF\C{4})(?:Exif\x00\x00)*"
_XMP_HEADER_PATTERN = r"\C{4}http://ns\.adobe\.com/xap/1\.0/\x00|\C{4}iTXtXML:com\.adobe\.xmp\x00|XMP "
_XMP_ORIENTATION_PATTERN = r'\C*?tiff:Orientation(?:="|>)([0-9])\C*'
_TIFF_PATTERN = r"(II|MM)(\*\x00|\x00\*)\C*"

_MAX_CHUNKS = 20_000
_CHUNK_HEADER_BYTES = 40
# The weight of each of a chunk's first 8 bytes in its length field.
_LENGTH_BYTE_WEIGHTS = (
    (0, 0, 1 << 8, 1, 0, 0, 0, 0),  # JPEG
    (1 << 24, 1 << 16, 1 << 8, 1, 0, 0, 0, 0),  # PNG
    (0, 0, 0, 0, 1, 1 << 8, 1 << 16, 1 << 24),  # WebP
)
_JPEG_START_OF_SCAN = 0xDA
_JPEG_MARKERS_WITHOUT_LENGTH = (0, 0xFF, *range(0xD0, 0xDA))

_ORIENTATION_TAG = 0x0112
_TIFF_ENTRY_BYTES = 12
_TIFF_SHORT_TYPES = (3, 8)
_TIFF_LONG_TYPES = (4, 9)


def detect_metadata(encoded_images: tf.Tensor) -> tf.Tensor:
    """Returns whether each image may have an orientation. This is much cheaper than `read_orientation`."""
    return tf.strings.regex_full_match(encoded_images, _METADATA_PATTERN)


def read_orientation(encoded_image: tf.Tensor) -> tf.Tensor:
    """Returns the orientation code as Pillow reads it: from the first EXIF directory, else from XMP, else 1."""
    exif_chunk, xmp_chunk = _find_metadata_chunks(encoded_image)
    exif_orientation = _parse_exif_orientation(exif_chunk)
    xmp_with_default = xmp_chunk + 'tiff:Orientation="1'
    xmp_digit = tf.strings.regex_replace(xmp_with_default, _XMP_ORIENTATION_PATTERN, r"\1", replace_global=False)
    return tf.where(exif_orientation >= 0, exif_orientation, tf.strings.to_number(xmp_digit, tf.int64))


def is_transposed(orientation: tf.Tensor) -> tf.Tensor:
    """Returns whether applying `orientation` swaps the height and the width."""
    return _is_one_of(orientation, 5, 6, 7, 8)


def apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Makes `image` upright. An `orientation` code other than 2 to 8 leaves it unchanged."""
    image = tf.transpose(image, tf.where(is_transposed(orientation), [1, 0, 2], [0, 1, 2]))
    image = tf.where(_is_one_of(orientation, 2, 3, 6, 7), image[:, ::-1], image)
    return tf.where(_is_one_of(orientation, 3, 4, 7, 8), image[::-1], image)


def _find_metadata_chunks(encoded_image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the first EXIF chunk and the last XMP chunk, each empty if absent.

    It walks the file's chunks, because a substring search would also match the metadata of an embedded thumbnail.
    """
    is_jpeg, is_png, is_webp = (
        tf.strings.substr(encoded_image, 0, len(signature)) == signature
        for signature in (JPEG_SIGNATURE, _PNG_SIGNATURE, _WEBP_SIGNATURE)
    )
    file_size = tf.cast(tf.strings.length(encoded_image), tf.int64)

    def read_bytes(offset: tf.Tensor, byte_count: tf.Tensor | int) -> tf.Tensor:
        return tf.strings.substr(encoded_image, offset, tf.cast(byte_count, tf.int64))

    def parse_chunk_size(header: tf.Tensor) -> tf.Tensor:
        header_bytes = tf.cast(tf.io.decode_raw(tf.strings.substr(header, 0, 8), tf.uint8), tf.int64)
        lengths = tf.reduce_sum(header_bytes * tf.constant(_LENGTH_BYTE_WEIGHTS, tf.int64), 1)
        jpeg_length, png_length, webp_length = tf.unstack(lengths)
        first_byte, marker, *_ = tf.unstack(header_bytes, 8)
        is_padding = (first_byte != 0xFF) | _is_one_of(marker, *_JPEG_MARKERS_WITHOUT_LENGTH)
        jpeg_size = tf.where(marker == _JPEG_START_OF_SCAN, file_size, jpeg_length + 2)
        jpeg_size = tf.where(is_padding, tf.ones_like(jpeg_size), jpeg_size)
        png_size = png_length + 12
        webp_size = webp_length + 8 + webp_length % 2
        return tf.where(is_jpeg, jpeg_size, tf.where(is_png, png_size, webp_size))

    def read_chunk(offset: tf.Tensor, exif_chunk: tf.Tensor, xmp_chunk: tf.Tensor) -> tuple[tf.Tensor, ...]:
        header = read_bytes(offset, _CHUNK_HEADER_BYTES)
        chunk_size = parse_chunk_size(header)
        is_exif = tf.strings.regex_full_match(header, rf"({_EXIF_HEADER_PATTERN})\C*")
        is_xmp = tf.strings.regex_full_match(header, rf"({_XMP_HEADER_PATTERN})\C*")
        chunk = read_bytes(offset, chunk_size * tf.cast(is_exif | is_xmp, tf.int64))
        exif_chunk = tf.where(is_exif & (exif_chunk == b""), chunk, exif_chunk)
        return offset + chunk_size, exif_chunk, tf.where(is_xmp, chunk, xmp_chunk)

    file_header_size = tf.cast(tf.where(is_jpeg, 2, tf.where(is_png, 8, 12)), tf.int64)
    start_offset = tf.where(is_jpeg | is_png | is_webp, file_header_size, file_size)
    _, exif_chunk, xmp_chunk = tf.while_loop(
        lambda offset, *_: offset + 8 <= file_size,
        read_chunk,
        (start_offset, tf.constant(b""), tf.constant(b"")),
        maximum_iterations=_MAX_CHUNKS,
    )
    return exif_chunk, xmp_chunk


def _parse_exif_orientation(exif_chunk: tf.Tensor) -> tf.Tensor:
    """Returns the orientation tag of the first EXIF directory, or -1 if there is none."""
    payload = tf.strings.regex_replace(exif_chunk, _EXIF_HEADER_PATTERN, "", replace_global=False)
    payload = tf.where(tf.strings.regex_full_match(payload, _TIFF_PATTERN), payload, b"")
    tiff_bytes = tf.io.decode_raw(payload + b"\0", tf.uint8)  # A read past the end is clamped to this zero.
    end_offset = tf.size(tiff_bytes, tf.int64) - 1
    is_little_endian = tiff_bytes[0] == ord("I")

    def read_integer(offset: tf.Tensor | int, byte_count: int) -> tf.Tensor:
        byte_indices = tf.range(byte_count, dtype=tf.int64)
        byte_offsets = tf.minimum(tf.cast(offset, tf.int64)[..., None] + byte_indices, end_offset)
        shifts = 8 * tf.where(is_little_endian, byte_indices, byte_count - 1 - byte_indices)
        byte_values = tf.cast(tf.gather(tiff_bytes, byte_offsets), tf.int64)
        return tf.reduce_sum(tf.bitwise.left_shift(byte_values, shifts), -1)

    directory_offset = read_integer(4, 4)
    entry_offsets = directory_offset + 2 + _TIFF_ENTRY_BYTES * tf.range(read_integer(directory_offset, 2))
    matching_offsets = entry_offsets[read_integer(entry_offsets, 2) == _ORIENTATION_TAG]
    entry_offset = tf.reduce_min(tf.concat([matching_offsets, [end_offset]], 0))
    field_type = read_integer(entry_offset + 2, 2)
    is_long = _is_one_of(field_type, *_TIFF_LONG_TYPES)
    orientation = tf.where(is_long, read_integer(entry_offset + 8, 4), read_integer(entry_offset + 8, 2))
    orientation *= tf.cast(_is_one_of(field_type, *_TIFF_SHORT_TYPES, *_TIFF_LONG_TYPES), tf.int64)
    return tf.where(entry_offset < end_offset, orientation, -tf.ones_like(orientation))


def _is_one_of(value: tf.Tensor, *choices: int) -> tf.Tensor:
    return tf.reduce_any(value == tf.constant(choices, tf.int64))
