# Qwen3-30B-A3B on two hosts of eight H100s: 1,024 rows of 4,096 tokens a step, dropless.
# For your own data, add dataset_type=files train_files=GLOB tokenizer_path=FOLDER.
base_config: base.yml

model_name: qwen3-30b-a3b
run_name: qwen3_30b_a3b
topology: 2x8
learning_rate: 3.0e-4
load_balance_loss_weight: 0.001

max_target_length: 4096
per_device_batch_size: 8
gradient_accumulation_steps: 8

# With eight rows in a pass, gathering the experts costs less than sending the tokens to them.
dcn_data_parallelism: 1
dcn_fsdp_parallelism: 2
remat_policy: custom
context: device
out_proj: device
pgle: false
