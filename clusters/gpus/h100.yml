# An H100 SXM with 80 GB, at the clock that unbroken matmuls sustain. See docs/plan.md.
format: 1
xla_target: h100.txtpb

# Fitted to kernels in traces of Llama 3 8B, 70B and 405B.
bf16_tflops: 705
fp8_tflops: 1385
attention_forward_tflops: 500
attention_backward_tflops: 440
clock_boost: 1.18
hbm_gbytes_per_s: 2700
host_gbytes_per_s: 30  # on the slowest host seen; others give a lone GPU 49
kernel_us: 4  # added to every kernel

# Assumed, not measured.
fp32_tflops: 350  # TF32, at half the rate of bf16
