import os
import warnings

import jax
import pytest

from tests.paddle.libraries import Jaxops, Paddle


@pytest.fixture(scope="session")
def paddle():
    try:
        with warnings.catch_warnings(action="ignore"):
            import paddle
    except ImportError as error:
        stop = pytest.fail if os.environ.get("JAXOPS_REQUIRE_PADDLE") == "1" else pytest.skip
        stop(f"Paddle cannot be imported ({error}); install paddlepaddle==3.3.1")
    paddle.set_device("cpu")
    return paddle


@pytest.fixture
def theirs(paddle):
    paddle.seed(0)
    yield Paddle(paddle)
    paddle.set_grad_enabled(True)  # Some of its decorators leave the mode off.


@pytest.fixture
def ours():
    with jax.enable_x64(True):
        yield Jaxops()
