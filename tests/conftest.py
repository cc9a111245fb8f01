import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import forked_smoke_test

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

gc.set_threshold(200_000, 50, 100)  # As in the command. Importing TFX creates millions of objects.

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core already has a test worker, so the libraries' thread pools would only spin against each other.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ.setdefault(variable, "1")


def pytest_collection_finish():
    gc.freeze()  # The modules live until the end, so no later collection needs to scan them.


@pytest.fixture(scope="session", autouse=True)
def smoke_test_server():
    with forked_smoke_test.run_server():
        forked_smoke_test.redirect_smoke_tests()
        yield


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.exists():
        pytest.skip("needs the real data in ../shared/data")
    return directory


@pytest.fixture
def kfp_server():
    from tests.pipeline.runners.kfp_backend import FakeBackend

    backend = FakeBackend()
    yield backend
    backend.server.shutdown()
    backend.server.server_close()


@pytest.fixture(scope="session", autouse=True)
def isolated_user_cache(tmp_path_factory):
    """Redirects the user's cache, where `check` writes its report, but keeps Hugging Face's weights."""
    with pytest.MonkeyPatch.context() as patch:
        default_hf_home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(default_hf_home)))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
