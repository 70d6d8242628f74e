"""The keys that say what is computed: the model, its precision and what it recomputes."""

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from MaxText.config.schema.section import Automatic, Dtype, Section

RematPolicy = Literal[
    "full",
    "save_out_proj",
    "save_qkv_proj",
    "save_dot_except_mlp",
    "save_dot_with_context_except_mlp",
    "save_dot_except_mlpwi",
    "minimal",
    "minimal_with_context",
    "qkv_proj_offloaded",
    "minimal_offloaded",
    "save_dispatch",
    "custom",
    "auto",
    "none",
]
Attention = Literal[
    "autoselected", "mosaic_flash", "cudnn_flash_te", "cudnn_flash_jax", "dot_product"
]
Quantization = Literal[
    "", "fp8", "mxfp8", "te_fp8_currentscaling", "te_fp8_delayedscaling", "te_mxfp8"
]
Keeping = Literal["remat", "device", "offload"]

FAMILIES = {
    "llama2": "MaxText.models.llama:Llama",
    "mixtral": "MaxText.models.mixtral:Mixtral",
    "qwen2": "MaxText.models.qwen2:Qwen2",
    "qwen3": "MaxText.models.qwen3:Qwen3",
    "qwen3_moe": "MaxText.models.qwen3_moe:Qwen3Moe",
    "gemma3": "MaxText.models.gemma3:Gemma3",
}
"""The values of `decoder_block` that need no import path."""


def _family_or_import_path(name: str) -> str:
    if name.lower() in FAMILIES:
        return name.lower()
    if not re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+", name):
        raise ValueError(
            f"it is not supported. The families are {', '.join(FAMILIES)}, and one of your own is "
            "named as package.module:Class"
        )
    return name


def _pattern(letters: str) -> str:
    if not set(letters.upper()) <= {"L", "G"}:
        raise ValueError("it must be letters such as LLG: L has the window, and G sees everything")
    return letters.upper()


class ModelConfig(Section):
    """The model"""

    model_name: str = "default"
    """A file in configs/models/, which sets the sizes below."""
    decoder_block: Annotated[str, AfterValidator(_family_or_import_path)] = "llama2"
    """The family, or `package.module:Class` for your own: see docs/models.md. `llama2` and
    `mixtral` both give a Llama, or a Mixtral if `num_experts` is above 1."""
    base_emb_dim: PositiveInt = 2048
    """Width of the residual stream."""
    base_mlp_dim: PositiveInt = 7168
    """Hidden width of the SwiGLU block, or of each expert."""
    base_num_decoder_layers: PositiveInt = 16
    """Decoder layers."""
    base_num_query_heads: PositiveInt = 16
    """Query heads."""
    base_num_kv_heads: PositiveInt = 16
    """Key and value heads. Fewer than query heads gives grouped-query attention."""
    head_dim: PositiveInt = 128
    """Size of one head."""
    vocab_size: PositiveInt = 32000
    """Tokens in the vocabulary. It is padded inside when tensor parallelism does not divide it."""
    num_experts: PositiveInt = 1
    """Above 1, each layer's SwiGLU is a mixture of this many. See docs/experts.md."""
    num_experts_per_tok: PositiveInt = 1
    """How many of them each token chooses."""
    normalize_expert_weights: bool = True
    """A token's weights for its experts sum to 1. `qwen3_moe` may leave them as the router's
    probabilities instead."""
    sliding_window_size: NonNegativeInt = 0
    """A token attends to this many tokens, which end with itself. 0 is no window."""
    attention_pattern: Annotated[str, AfterValidator(_pattern)] = ""
    """For `qwen2`, `qwen3` and `gemma3`: letters that repeat over the layers. L has the window, and
    G has none. Empty is `LLLLLG` for `gemma3`, and otherwise `L`."""
    normalization_layer_epsilon: PositiveFloat = 1e-5
    """RMSNorm's epsilon."""
    rope_max_timescale: PositiveFloat = 10000
    """RoPE's base, theta."""
    rope_scaling_factor: Annotated[float, Field(ge=1)] = 1
    """How far RoPE's wavelengths are stretched. 1 is no scaling."""
    rope_scaling_type: Literal["llama3", "linear", "yarn"] = "llama3"
    """Which of them: `linear` stretches all, and the others only the long ones."""
    yarn_original_length: PositiveInt = 32768
    """With `yarn`: the length of the rows that the model was first trained on."""
    yarn_beta_fast: PositiveFloat = 32.0
    """With `yarn`: waves that turn this often in that length are kept."""
    yarn_beta_slow: PositiveFloat = 1.0
    """With `yarn`: waves that turn this seldom in it are stretched in full."""
    yarn_attention_factor: NonNegativeFloat = 0
    """With `yarn`: multiplies queries and keys. 0 is 1 + 0.1 ln(`rope_scaling_factor`)."""
    local_rope_max_timescale: float = -1
    """For `gemma3`: RoPE's base in the windowed layers, where it is never scaled. -1 is
    `rope_max_timescale`."""
    logits_via_embedding: bool = False
    """Tie the output matrix to the embedding."""
    normalize_embedding_logits: bool = True
    """Divide tied logits by the square root of `base_emb_dim`. `gemma3` never does."""
    query_scale: PositiveFloat = 1
    """Multiplies attention's scores at run time. Fresh query weights hold the rest of
    1/sqrt(`head_dim`), so with 1 all of it is folded into them, as in upstream MaxText.
    Families with a norm on the queries fold nothing, and multiply by both."""
    init_weights_seed: NonNegativeInt = 0
    """Seed of the fresh weights, which are the same on any mesh."""

    @property
    def has_experts(self) -> bool:
        return self.num_experts > 1

    @property
    def sizes_imply_family(self) -> bool:
        """Then records leave `decoder_block` out, as those from before the key do."""
        return self.decoder_block in ("llama2", "mixtral")

    @property
    def family(self) -> str:
        if self.sizes_imply_family:
            return "mixtral" if self.has_experts else "llama2"
        return self.decoder_block


class ComputeConfig(Section):
    """Precision and kernels"""

    dtype: Dtype = "bfloat16"
    """Type of activations, matmul operands and gathered weights."""
    weight_dtype: Dtype = "float32"
    """Type of the stored weights and of Adam's moments. bfloat16 keeps no float32 copy."""
    grad_dtype: Dtype = "float32"
    """Type in which gradients are summed over `gradient_accumulation_steps`."""
    grad_reduce_in_fp32: bool = False
    """Sum gradients over devices in float32, for twice the bytes on the wire. Otherwise FSDP sums
    them in `dtype`."""
    quantization: Quantization = ""
    """Run the layers' matmuls on eight-bit operands. See docs/precision.md."""
    quantize_logits_proj: bool = False
    """With `quantization`: the output matmul too."""
    fp8_fast_accumulation: bool = False
    """With FP8: the backward matmuls also sum in the tensor cores' narrower type, as the forward
    ones always do. See docs/precision.md."""
    fused_kernels: bool = True
    """For bfloat16 on Hopper GPUs: use our own kernels for FP8's casts, the MLP's adapters, the
    experts' grouped GEMM and `attention=autoselected`. false runs what other GPUs do."""
    matmul_precision: Literal["default", "high", "highest"] = "default"
    """JAX's precision for float32 matmuls."""
    logits_dot_in_fp32: bool = False
    """Compute the output matmul in float32. The softmax is in float32 either way."""
    num_vocab_tiling: Automatic = -1
    """Compute the loss in this many tiles of tokens, one at a time. -1: by the logits' size."""
    attention: Attention = "autoselected"
    """`autoselected` is the first of the other values that can run: our own kernels on Hopper,
    cuDNN's on other GPUs, or plain JAX. See docs/precision.md."""
    capacity_factor: float = -1
    """An expert takes this many times its even share of a row's tokens, and drops the rest.
    -1 drops none."""
    scan_layers: bool = True
    """Compile one layer and loop over it. Unrolled layers run faster and compile slower."""
    scan_unroll: Automatic = -1
    """Layers in one iteration of that loop. Collectives overlap across them. -1: two on GPUs
    with a tensor axis, if that makes two or more whole iterations, and otherwise one."""
    gather_weights_once: bool = False
    """FSDP gathers the weights once a step and holds them whole, for the backward pass and all
    `gradient_accumulation_steps`. Needs `scan_layers=false`. See docs/memory.md."""


class RematConfig(Section):
    """Recomputation"""

    remat_policy: RematPolicy = "full"
    """What each layer keeps for the backward pass, besides its input. `auto` keeps the most
    valuable residuals that fit the memory budget. See docs/memory.md."""
    remat_every_n_layers: PositiveInt = 1
    """Apply the policy to one layer in this many. The others keep every named residual."""
    decoder_layer_input: Literal["device", "offload"] = "device"
    """With `remat_policy=custom`: where a layer's input is kept. `offload` is host memory."""
    qkv_proj: Keeping = "remat"
    """With `custom`: the next three at once."""
    query_proj: Keeping = "remat"
    """With `custom`: the queries."""
    key_proj: Keeping = "remat"
    """With `custom`: the keys."""
    value_proj: Keeping = "remat"
    """With `custom`: the values."""
    context: Keeping = "remat"
    """With `custom`: attention's result."""
    out_proj: Keeping = "remat"
    """With `custom`: attention's output projection."""
    dispatch: Keeping = "remat"
    """With `custom`: the tokens that have arrived at a device's experts."""
    mlpwi: Keeping = "remat"
    """With `custom`: the next two at once."""
    mlpwi_0: Keeping = "remat"
    """With `custom`: the gate projection."""
    mlpwi_1: Keeping = "remat"
    """With `custom`: the up projection."""
    mlpwo: Keeping = "remat"
    """With `custom`: the down projection."""
