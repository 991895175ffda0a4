import subprocess
import sys

from tests.checkout import ROOT

SCRIPT = """
import sys

import jax

settings = dict(jax.config.values)
import jaxops

assert jax.config.values == settings
assert not {"jaxops.testing", "jaxops.deepmd", "scipy", "optax"} & sys.modules.keys()
assert set(jaxops.__all__) <= set(dir(jaxops))
assert callable(jaxops.testing.check_op)
assert "mpmath" not in sys.modules
assert not hasattr(jaxops, "tesing")
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
assert jax.device_count("cpu") == 3
"""


def test_importing_loads_little_and_leaves_jax_as_it_was():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
