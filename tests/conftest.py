import signal

import pytest

from symnet.ir import verify


@pytest.fixture(autouse=True, scope="session")
def cold_kernel_cache(tmp_path_factory):
    """The tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYMNET_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell's background job ignores Ctrl-C, and a test that waits for one would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def verify_passes():
    """Check the graph that each compiler pass returns."""
    verify.VERIFY_PASSES = True
