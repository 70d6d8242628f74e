import gc
import os
import platform
import shlex
import tempfile
from pathlib import Path

import pytest

# Before anything imports JAX: tests run on eight virtual CPU devices, whatever the machine has.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Each program, and each GPU kernel, is compiled once in a run, whichever process needs it first.
if "TESTS_CACHE" not in os.environ:  # workers inherit it
    _cache = tempfile.TemporaryDirectory(prefix="compiled")
    os.environ["TESTS_CACHE"] = _cache.name
os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{os.environ['TESTS_CACHE']}/programs"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
_flags = [
    # Tiny models spend their time in code generation. check_wheel.py runs without these flags.
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",  # no core is idle, and each part has a cost
    # GPU kernels cannot be timed here, and steps have most of theirs in common.
    "--xla_gpu_autotune_level=0",
    f"--xla_gpu_kernel_cache_file={shlex.quote(os.environ['TESTS_CACHE'])}/kernels",
    "--xla_gpu_enable_triton_gemm=false",  # as in the default preset
]
if platform.machine() == "x86_64":
    # The older emitters take under half the time. Whether they fuse a multiply and an add depends
    # on the shapes, and tests compare bits, so they get an instruction set that cannot.
    _flags += ["--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"]
    _flags += ["--xla_cpu_max_isa=AVX"]
os.environ["XLA_FLAGS"] = " ".join(_flags)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle ones spin
gc.set_threshold(50_000)  # tracing makes many objects, and few cycles

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session", autouse=True)
def away_from_the_home_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def started_backend():
    """Or the first command that a test ran would choose the flags and devices for all others."""
    import jax

    jax.devices()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """JAX's caches grow to millions of objects, which each full collection would walk."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """Real traces and command lines from other projects, which are not part of this one."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs ../shared/data")
    return folder
