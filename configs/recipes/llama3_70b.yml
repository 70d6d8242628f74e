# Llama 3 70B on sixteen hosts of eight H100s: 256 rows of 8,192 tokens a step.
# For your own data, add dataset_type=files train_files=GLOB tokenizer_path=FOLDER.
base_config: base.yml

model_name: llama3-70b
run_name: llama3_70b
topology: 16x8
learning_rate: 1.5e-4

max_target_length: 8192
per_device_batch_size: 0.5
gradient_accumulation_steps: 4

# Half a row a device leaves room to recompute no matmul, if one residual waits on the host.
ici_tensor_parallelism: 2
dcn_fsdp_parallelism: 16
scan_unroll: 8
remat_policy: custom
qkv_proj: device
context: device
out_proj: offload
mlpwi: device
pgle: false  # a profile gains nothing here, and would take a second compile
