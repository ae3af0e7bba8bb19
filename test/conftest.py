import os
import signal
import tempfile

import pytest
import torch
from hypothesis import settings
from tiny import tiny_model, tiny_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
# A shell's background job starts with Ctrl-C ignored, and would pass that on to the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Trackio reads this when it is first imported, which TRL may do before any test of it.
_TRACKIO_DIR = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["TRACKIO_DIR"] = _TRACKIO_DIR.name
# A Mac's virtual machine reports a GPU that it cannot use.
torch.backends.mps.is_available = lambda: False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with its tokenizer, for ``from_pretrained`` and ``--model``."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model(initializer_range=0.05).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
