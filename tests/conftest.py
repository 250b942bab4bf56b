import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Idle OpenMP and OpenBLAS threads spin, which takes the cores from the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

if not shutil.which("nvidia-smi"):  # Triton reads this when a kernel is defined
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """Run the manual's examples first. They are a quarter of the work, all in one process."""
    items.sort(key=lambda item: item.path.parent.name != "docs")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real data sets, which the project does not ship."""
    directory = os.environ.get("RANKBENCH_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs real data: set RANKBENCH_DATA")
    return Path(directory).resolve()
