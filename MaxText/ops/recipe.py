"""What each value of `quantization` means, on the devices at hand."""

from dataclasses import dataclass

import jax

from MaxText.config.schema import ComputeConfig
from MaxText.errors import UserError
from MaxText.ops.mosaic import kernels_run

_FIRST_WITH_FP8, _FIRST_WITH_BLOCKS = 8.9, 10.0  # compute capabilities: Ada and Blackwell
_LONGEST_FAST_SUM = 32768  # the error grows with the length: see docs/precision.md


@dataclass(frozen=True)
class Recipe:
    dtype: str
    """Of products."""
    native: bool = False
    """Whether the device multiplies eight-bit operands. If not, they are widened first."""
    blocks: bool = False
    """MXFP8, in place of one scale for a tensor."""
    round_up: bool = False
    """Blocks' scales are rounded up, so that no value saturates."""
    delayed: bool = False
    """Activations and gradients are scaled by the amax of earlier steps."""
    fused: bool = False
    """Casts are made by our kernel, for the matrices that its tiles divide."""
    longest_fast_sum: int = 0
    """Gradients' products of up to this many terms accumulate in the tensor cores alone, as the
    forward pass's do. Longer ones are added up in float32 every few terms."""
    frozen: bool = False
    """The matrices get no gradients, so no other operand is needed in a second layout."""

    @property
    def casts_once(self) -> bool:
        """Whether the state holds the matrices' casts. MXFP8's two are larger than the matrix."""
        return self.frozen and not self.blocks

    def __str__(self) -> str:
        scaling = "delayed" if self.delayed else "current"
        kind = "MXFP8 in blocks of 32" if self.blocks else f"FP8 with {scaling} scaling"
        if self.native:
            matmuls = f"{kind}, in XLA's {'block-scaled' if self.blocks else 'cuBLASLt'} matmuls"
            extras = {"fused casts": self.fused, "fast accumulation": self.longest_fast_sum}
            used = " and ".join(name for name, on in extras.items() if on)
            return f"{matmuls}, with {used}" if used else matmuls
        return f"{kind}, EMULATED on this device: the same numerics, and no faster"


def choose_recipe(config: ComputeConfig, device: jax.Device, frozen: bool = False) -> Recipe | None:
    if not (name := config.quantization):
        return None
    blocks, on_gpu = name.endswith("mxfp8"), device.platform == "gpu"
    capability = float(device.compute_capability) if on_gpu else 0.0
    if on_gpu and not blocks and capability < _FIRST_WITH_FP8:
        raise UserError(
            f"quantization={name} needs compute capability {_FIRST_WITH_FP8} or more, and the "
            f"{device.device_kind} has {capability}. Leave the key out."
        )
    return Recipe(
        dtype=config.dtype,
        native=capability >= (_FIRST_WITH_BLOCKS if blocks else _FIRST_WITH_FP8),
        blocks=blocks,
        round_up=name == "te_mxfp8",
        delayed=name == "te_fp8_delayedscaling",
        fused=kernels_run(config, device) and not blocks,
        longest_fast_sum=_LONGEST_FAST_SUM * config.fp8_fast_accumulation,
        frozen=frozen,
    )
