import os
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


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests out of the user's cache, and parallel workers out of each other's.

    Set the variable yourself to keep modules between runs.
    """
    with pytest.MonkeyPatch.context() as patch:
        if "JAXMX_CACHE_DIR" not in os.environ:
            patch.setenv("JAXMX_CACHE_DIR", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of outside test data, which is kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test data in ../shared/data is absent")
    return folder
