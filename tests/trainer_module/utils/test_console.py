import io
import os
import subprocess
import sys

import click
import pytest

from tests.helpers import VISIONGATE_EXECUTABLE
from trainer_module.utils.console import EscapingStream


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("message", ["cat\x1b[2J", b"cat\x1b[2J"], ids=["text", "bytes"])
def test_escaping_stream_escapes_click_output(monkeypatch, message, encoding):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", EscapingStream(stdout))
    click.echo(message, color=True)
    assert stdout.buffer.getvalue() == b"cat\\x1b[2J\n"


def test_shell_completion_prints_script():
    environment = os.environ | {"_VISIONGATE_COMPLETE": "zsh_source"}
    assert "#compdef visiongate\n" in subprocess.check_output([VISIONGATE_EXECUTABLE], env=environment, text=True)
