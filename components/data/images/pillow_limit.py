"""Suspends Pillow's decompression bomb check for the current thread, where the codec applies MAX_PIXELS instead.

In Pillow 13 the limit is one global, which belongs to the host application, and `Image.open` takes no limit parameter.
This patch is not in components/patches.py because that module imports TFX, which decoder processes must not load.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from PIL import Image

_is_limit_suspended: ContextVar[bool] = ContextVar("is_limit_suspended", default=False)
_original_bomb_check = Image._decompression_bomb_check


def _check_decompression_bomb(*args: Any, **kwargs: Any) -> None:
    if not _is_limit_suspended.get():
        _original_bomb_check(*args, **kwargs)


Image._decompression_bomb_check = _check_decompression_bomb


@contextmanager
def suspend_pillow_limit() -> Iterator[None]:
    """Skips the check against `Image.MAX_IMAGE_PIXELS` inside the block. Other threads are not affected."""
    token = _is_limit_suspended.set(True)
    try:
        yield
    finally:
        _is_limit_suspended.reset(token)
