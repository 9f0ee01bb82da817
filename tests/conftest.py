import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Tests never touch the user's cache. Set the variable yourself to keep modules between runs.
    if "JAXMX_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="jaxmx-tests-")
        os.environ["JAXMX_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of outside test data, which is kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test data in ../shared/data is absent")
    return folder
