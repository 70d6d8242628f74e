"""What our Mosaic GPU kernels share. Each has a plain JAX twin, for where it cannot run."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from MaxText.config.schema import ComputeConfig

_HOPPER = 9.0


def can_run_on(device: jax.Device) -> bool:
    hopper = device.platform == "gpu" and float(device.compute_capability) == _HOPPER
    return hopper and jax.__version_info__ >= (0, 11, 2)


def kernels_run(config: ComputeConfig, device: jax.Device) -> bool:
    return config.fused_kernels and config.dtype == "bfloat16" and can_run_on(device)


def swizzled(columns: int, dtype: Any) -> tuple:
    """A layout in shared memory whose rows and columns are both free of bank conflicts."""
    tiling = plgpu.TilingTransform((8, columns))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(columns * dtype.itemsize)  # type: ignore[abstract]


def launcher(
    kernel: Callable,
    name: str,
    out_type: Any,
    grid: dict,
    own_barriers: bool = False,
    **options: Any,
) -> Callable:
    """Blocks are many and short, so a collective beside them takes only its share of the SMs.

    With `own_barriers`, Pallas puts none around the kernel's stores.
    """
    parameters = plgpu.CompilerParams(
        approx_math=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=own_barriers,
    )
    return plgpu.kernel(
        kernel,
        out_type=out_type,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=parameters,
        **options,
    )
