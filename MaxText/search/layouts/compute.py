"""How long a device computes in each phase of a step, by arithmetic."""

from functools import partial

from MaxText.search.layouts.memory import layer_bytes
from MaxText.search.layouts.share import Share
from MaxText.search.layouts.sizes import Kept
from MaxText.search.layouts.transfers import AT_A_LOOP_S_EDGE, MATRICES
from MaxText.toolkit import Target

# How often the kernels that are no matmuls pass over their arrays.
_FORWARD_PASSES, _BACKWARD_PASSES = 2.3, 6.5  # a layer's activations
_CASTS = 1.4  # times as often in FP8
_COPIES_OF_EVERYTHING = 14  # for a loop that stacks unnamed values too
_LOGIT_PASSES, _GATHERED_KEY_PASSES, _OPTIMIZER_PASSES = 4, 25, 2.5

_USUAL_LOAD, _SPARED_BY_ATTENTION = 0.93, 0.45  # of the power of unbroken matmuls
_IDLE_FLOPS_A_TERM = 3.5e6  # in a matmul's last wave of tiles, for each term of its sums
_ATTENTION_TAILS_US = 400
_KERNELS = 20  # in a layer's forward pass, for each slice


class Compute:
    """In microseconds, for one microbatch. `together` is the layers in an iteration."""

    def __init__(self, share: Share, kept: Kept, together: int, target: Target) -> None:
        self.share, self.sizes, self.layout = share, share.sizes, share.layout
        self.kept, self.together, self.gpu = kept, together, (gpu := target.gpu)
        self.wide_tflops = gpu.bf16_tflops if self.sizes.value_bytes == 2 else gpu.fp32_tflops
        self.tflops = gpu.fp8_tflops if self.sizes.is_fp8 else self.wide_tflops

    def layer_us(self) -> tuple[float, float, float]:
        """Forward, backward, and what the backward pass repeats of the forward one."""
        share, sizes, gpu, kept = self.share, self.sizes, self.gpu, self.kept
        work, tokens = share.work, share.tokens
        flops: float = work.forward["attention"] * tokens
        if self.layout.split.gathers_keys and sizes.pays_for_packing:
            flops *= 1 + 1 / self.layout.split.chunks
        rate = partial(gpu.attention_tflops, own=sizes.own_attention)
        attention = flops / rate(backward=False) / 1e6
        attention_back = 2.5 * flops / rate(backward=True) / 1e6
        matmuls = work.forward["matmul"] * tokens / self.tflops / 1e6
        # Attention draws less power than matmuls, and the GPU spends that on its clock.
        attending = (attention + attention_back) / (attention + attention_back + 3 * matmuls)
        clock = min((_USUAL_LOAD - _SPARED_BY_ATTENTION * attending) ** (-1 / 3), gpu.clock_boost)
        one_pass = self._traffic_us(tokens * share.activations * sizes.value_bytes)
        one_pass *= _CASTS if sizes.is_fp8 else 1

        forward = (matmuls + attention) / clock + _FORWARD_PASSES * one_pass
        backward = ((1 + sizes.trained_share) * matmuls + attention_back) / clock
        backward += _BACKWARD_PASSES * one_pass
        if self.layout.scan_unroll:
            copies = _COPIES_OF_EVERYTHING if kept.is_everything else min(self.together, 2) / 2
            forward += copies * self._traffic_us(layer_bytes(share, kept.on_device))
        offloading = layer_bytes(share, kept.on_host) / gpu.host_gbytes_per_s / 1e3
        forward += max(offloading - forward, AT_A_LOOP_S_EDGE * offloading / self.together)
        backward += AT_A_LOOP_S_EDGE * offloading / self.together

        repeated = (work.backward["matmul"] - kept.spared["matmul"]) / work.forward["matmul"] - 2
        unkept = 1 - kept.spared["attention"] / work.forward["attention"]
        again = (max(repeated, 0) * matmuls + unkept * attention) / clock
        again += 0 if kept.is_everything else one_pass / 2
        tails = self._tails_us()
        return forward + tails / 3, backward + 2 * tails / 3, again

    def _tails_us(self) -> float:
        """What a layer costs however few tokens a device has: kernels' ends, and copies."""
        share = self.share
        summed_over = MATRICES * (2 * self.sizes.width * share.slices + share.tokens)
        matmuls = _IDLE_FLOPS_A_TERM * summed_over / self.tflops / 1e6
        split = self.layout.split
        calls = len(self.layout.overlap.rows) * (2 if split.gathers_keys else split.head_groups)
        kernels = 3 * _KERNELS * self.gpu.kernel_us * share.slices
        copied = share.layer_weights * self.sizes.gathered_bytes
        copied += _GATHERED_KEY_PASSES * share.gathered_keys * self.sizes.value_bytes
        return matmuls + kernels + calls * _ATTENTION_TAILS_US + self._traffic_us(copied)

    def tick_us(self) -> float:
        """A layer's weights are copied out of their stack twice, and their gradients added to."""
        sizes = self.sizes
        summing = sizes.trained_share * (sizes.value_bytes + 2 * sizes.sum_bytes)
        casting = 2 * (sizes.value_bytes + 1) * sizes.is_fp8
        each = 4 * sizes.value_bytes + summing + casting
        return self._traffic_us(self.share.layer_weights * each)

    def loss_us(self) -> float:
        share, sizes = self.share, self.sizes
        tflops = self.tflops if sizes.job.config.compute.quantize_logits_proj else self.wide_tflops
        flops = 2 * share.logits * sizes.width * (2 + sizes.trained_share)
        traffic = _LOGIT_PASSES * (share.logits + share.table) * sizes.value_bytes
        if self.layout.microbatches > 1 and not self.layout.stages:
            traffic += share.stored * sizes.trained * (sizes.value_bytes + 2 * sizes.sum_bytes)
        return flops / tflops / 1e6 + self._traffic_us(traffic)

    def optimizer_us(self) -> float:
        return self._traffic_us(_OPTIMIZER_PASSES * self.share.stored * self.sizes.state_bytes)

    def _traffic_us(self, size: float) -> float:
        return size / self.gpu.hbm_gbytes_per_s / 1e3
