"""GPUs that are not there: what XLA needs to compile for one, and how fast it is."""

import ctypes
import importlib.metadata
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import jax
from jax.experimental import topologies

from MaxText.errors import UserError
from MaxText.text.decoding import read_text
from MaxText.text.yaml_file import Entry
from MaxText.toolkit.hardware.shipped import Shipped
from MaxText.toolkit.hardware.topology import Topology

FORMAT = 1
_SHIPPED = Shipped("GPU", key="target_gpu", pattern="gpus/*.yml")
_RANGES = {
    "bf16_tflops": (1, 1e6),
    "fp8_tflops": (1, 1e6),
    "fp32_tflops": (1, 1e6),
    "attention_forward_tflops": (1, 1e6),
    "attention_backward_tflops": (1, 1e6),
    "hbm_gbytes_per_s": (1, 1e6),
    "host_gbytes_per_s": (1, 1e6),
    "kernel_us": (0, 1e3),
}
_KEYS = ("xla_target", *_RANGES)
_OPTIONAL_RANGES = {"clock_boost": (1, 3)}
_OWN_ATTENTION = {False: 1.05, True: 1.17}  # of cuDNN's rates, forward and backward, in traces


@dataclass(frozen=True)
class Gpu:
    """The rates are at the clock that unbroken GEMMs sustain. See docs/plan.md."""

    name: str
    target_config: str
    """XLA's GpuTargetConfigProto, as text."""
    device_kind: str
    memory_bytes: int
    sms: int
    bf16_tflops: float
    fp8_tflops: float
    fp32_tflops: float
    attention_forward_tflops: float
    attention_backward_tflops: float
    hbm_gbytes_per_s: float
    host_gbytes_per_s: float
    kernel_us: float
    clock_boost: float = field(default=1, repr=False)  # stored digests of the repr lack it
    """The highest clock over that one."""

    def attention_tflops(self, *, backward: bool, own: bool) -> float:
        """The two fields are cuDNN's rates. `own` asks for that of our own kernel."""
        rate = self.attention_backward_tflops if backward else self.attention_forward_tflops
        return rate * (_OWN_ATTENTION[backward] if own else 1)


def load_gpu(name_or_path: str | Path) -> Gpu:
    fields = _read_fields(path := _SHIPPED.find(name_or_path))
    target = fields["xla_target"]
    config = read_text(target.path.parent / Path(target.text()).expanduser()).removesuffix("\n")

    def stated(key: str, pattern: str) -> str:
        if not (found := re.search(rf"^[^#\n]*\b{key}\s*:\s*{pattern}", config, re.MULTILINE)):
            raise target.error(f"{target.text()} has no `{key}`. Start from a copy of h100.txtpb.")
        return found[1]

    ranges = _RANGES | _OPTIONAL_RANGES
    return Gpu(
        name=path.stem,
        target_config=config,
        device_kind=stated("device_description_str", '"(.+?)"'),
        memory_bytes=int(stated("device_memory_size", r"([1-9]\d*)")),
        sms=int(stated("core_count", r"([1-9]\d*)")),
        **{key: fields[key].number(*ranges[key]) for key in ranges if key in fields},
    )


def gpu_for(device_kind: str) -> Gpu | None:
    """The shipped file for a device's `device_kind`. A PCIe or NVL card is not the SXM one."""
    shipped = map(load_gpu, _SHIPPED.files)
    return next((gpu for gpu in shipped if gpu.device_kind == device_kind), None)


def gpu_is_present() -> bool:
    """Starts no backend."""
    if jax.config.jax_platforms == "cpu":
        return False
    try:
        return not ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return False


def compile_only_devices(gpu: Gpu, topology: Topology) -> list[jax.Device]:
    """Listed domain by domain. They can be compiled for, and need no driver."""
    entries = importlib.metadata.entry_points(group="jax_plugins")
    if not (plugins := [each for each in entries if each.name.startswith("xla_cuda")]):
        raise UserError(
            "Compiling for a GPU needs JAX's CUDA plugin, though no GPU and no driver.\n"
            "Install it with:  pip install 'maxtext-overlap[cuda]'"
        )
    if not gpu_is_present():  # the plugin would look for a driver, and withdraw
        jax.config.update("jax_platforms", "cpu")
    describe = partial(
        topologies.get_topology_desc,
        platform="cuda",
        target_config=gpu.target_config,
        topology=f"{topology.domains}x1x{topology.per_domain}",
    )
    try:
        try:
            described = describe()
        except NotImplementedError:  # it has withdrawn already
            plugins[0].load().initialize()
            described = describe()
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"XLA cannot use the xla_target of {gpu.name}: {error}") from error
    return sorted(described.devices, key=lambda device: device.id)


def _read_fields(path: Path) -> dict[str, Entry]:
    root = Entry.read(path)
    fields = root.fields(("format", "extends", *_KEYS, *_OPTIONAL_RANGES))
    if "format" not in fields or fields["format"].text() != str(FORMAT):
        raise fields.get("format", root).error(
            f"this version reads GPU files that start with `format: {FORMAT}`. See docs/plan.md."
        )
    if base := fields.get("extends"):
        fields = _read_fields(_SHIPPED.extended_by(base)) | fields
    if missing := [key for key in _KEYS if key not in fields]:
        raise root.error(f"`{missing[0]}` is missing. Add it, or `extends: h100`.")
    return fields
