# What happens to upstream MaxText's keys that schema.py lacks. A key in the schema is never looked
# up here. A whole name beats a pattern, and an earlier pattern beats a later one.

# Any value is accepted, since it cannot change what is trained.
accepted:
  Details of how checkpoints are stored: >
    async_checkpointing_timeout_secs save_checkpoint_* checkpoint_storage_* checkpoint_todelete_*
    checkpoint_conversion_fn source_checkpoint_layout local_checkpoint_* enable_*_checkpoint*
    enable_autocheckpoint enable_orbax_v1 enable_single_replica_ckpt_restoring
    multi_tier_checkpointing_* mtc_* standalone_checkpointer_* colocated_python_* safetensors_*
  Monitoring and debugging services: >
    enable_goodput_recording monitor_goodput enable_checkpoint_cloud_logger gcs_metrics *goodput*
    *step*deviation* *heartbeat* *gcp_monitoring rolling_windows_seconds *vertex_tensorboard*
    managed_mldiagnostics* wandb_* *mllog* save_config_to_gcs prometheus_port *jax_profiler*
    xprof_* profile_cleanly profile_power_events hide_profiler_step_metric enable_*_profiling*
    tpu_* debug_sharding jax_debug_log_modules log_step_diagnostics record_internal_nn_metrics
    max_checkify *stack_trace* dump_step dump_hlo_* dump_jaxpr_* write_estimator_result
  Other ways to compute or place the same values: >
    use_iota_embed fused_qkv fused_mlp param_scan_axis cast_logits_to_fp32 override_model_config
    mesh_axes logical_axis_rules* override_logical_axis_rules *data_sharding* sharding_tolerance
    shard_mode shardy check_vma custom_mesh* allow_split_physical_axes optimize_mesh_for_tpu_v6e
    remove_size_one_mesh_axis_from_type subslice_shape force_unroll force_q_layout
    scan_remat_prevent_cse decoder_layer_input_unalias vocab_tiling_ag_once prefetch_fsdp_*
    dense_grad_reduce dense_fsdp_* *_in_kernel_order *gather*_once save_fsdp_gathered_weights
    lm_head_fsdp_as_vocab_tp tie_lm_head_cotangents defer_*reduce* max_inflight_computations
    *_before_run_start warmup_programs_in_init
    enable_padding_causal_mask
  TPU kernels: >
    sa_* *_sa_* *splash* *ragged* cost_estimate_flops_* dq_reduction_steps ring_scan_unroll
    use_max_logit_estimate use_fused_*_kernel fused_out_* use_gather_mosaic_kernel
  Decoding and serving: >
    default_prompt decode_sampling_* *prefill* inference_* *prefix_caching* *_axis_order
    autoregressive_decode_assert generate_slice enable_model_warmup enable_llm_inference_pool
    multi_sampling return_log_prob reshape_q kv_quant_* quantize_kvcache kv_tp_size vllm_*
    rollout_* weight_sync_* use_weight_converter use_weight_planner use_raiden_ffi
  Other ways to run the same pipeline: >
    num_pipeline_* pipeline_* scan_pipeline_* scan_layers_per_stage set_remat_policy_on_*
  Other ways to split the same rows: >
    context_parallel_* local_context_parallel_* context_sharding ulysses_*
  Other ways to compute the same experts: >
    megablox sparse_matmul moe_* *_moe* expert_replica* router_* *routed_experts *gmm*
    routed_bias_update_rate wi_tile_* wo_tile_* norm_topk_prob float32_weight_sum
    float32_gate_logits te_ep_* gate_matmul_precision use_custom_sort_vjp use_ring_of_experts
    *dropless* shard_exp_on_fsdp use_2d_fsdp_sharding *batch_split* lineage_*
  Details of quantization recipes that are not built: >
    quant_cfg_path quantize_mtp quantize_router_proj qwix_* *_calibration_method quantization_local_shard_count
    use_qwix_quantization use_manual_quantization replicate_quant_scale constant_bound_config
    checkpoint_is_quantized save_quantized_params_path unquantized_modules weight_block_size
    jax_mx_gradient_mode weight_sparsity_*_step
  Details of other architectures, which are off: >
    *_for_vit *_for_audio *image* video_* audio_* *_audio_* vision_* freeze_*_encoder_params
    dtype_mm mrope_section position_id_per_seconds mla_* *_mla_* *csa_* *_lora_rank o_groups
    qk_*_head_dim v_head_dim *_norm_with_scale qk_clip_threshold *indexer_* prune_shared_indexers
    index_share_pattern moba_* ds41_* gdn* *_gdn engram* *mhc* sinkhorn_iterations mtp_*
    compress_ratios *_rope_max_timescale *_rope_proportion *max_position_embeddings rope_factor
    beta_fast beta_slow mscale rope_interleave rope_truncate rope_attention_scaling
    causal_block_size block_diffusion_*
  Details of other training methods, which are off: >
    enable_dropout diloco_* num_diloco_fragments use_sequential_layers dcn_bandwidth_*
    *communication_overlapping* distill_* sft_* muon_* orpo_lambda
    per_device_batch_size_start per_device_batch_size_increment global_rampup_samples elastic_*
  Details of upstream's input pipelines: >
    eval_* *_eval tokenize_train_data tokenize_eval_data dataset_name train_split hf_* grain_*
    olmo_* mmap_* blend_* tokenizer_type tokenizer_trust_remote_code
    max_corpus_chars train_shard_in_read train_interleave_cycle_length
    packing_max_segments_per_sample

# Refused unless the value is a neutral one: those after the =, or else `off`, which stands for
# empty, none, false, 0 and -1. A `real_text` group has no effect on synthetic data, and an
# `only_with` group has none unless one of those keys is on.
refused:
  - remedy: The mesh has data, pipeline, fsdp, expert, context and tensor axes only.
    keys: ici_*_parallelism=1 dcn_*_parallelism=1
  - remedy: Rows are split by ici_context_parallelism or ici_tensor_sequence_parallelism.
    keys: ici_sequence_parallelism=1 dcn_sequence_parallelism=1
  - remedy: FSDP shards the optimizer's state (ici_fsdp_parallelism), and it stays on the devices.
    keys: shard_optimizer_over_data optimizer_memory_host_offload parameter_memory_host_offload
  - remedy: overlap=microbatch overlaps tensor parallelism's collectives.
    keys: te_comm_gemm_overlap=disabled
  - remedy: Matmuls run in `dtype`, or as `quantization` says.
    keys: >
      weight_sparsity_n weight_sparsity_m activations_in_float32 float32_qk_product
      float32_logits ce_bf16_logits_residual cast_grads_after_all_reduce
      param_update_stochastic_rounding
  - remedy: Give adapters as load_parameters_path or lora_restore_path.
    keys: lora_input_adapters_path hf_lora_adapter_path
  - remedy: LoRA's base is held in `dtype`.
    keys: lora_weight_qtype lora_tile_size
  - remedy: Experts are in every layer, and base_mlp_dim wide.
    keys: >
      base_moe_mlp_dim shared_experts first_num_*_layers interleave_moe_layer_step=1
      moe_expert_input_dim moe_router_input_dim moe_use_megatron_seq_aux_loss use_random_routing
      routed_scaling_factor=1 routed_score_func routed_bias n_routing_groups topk_routing_group
  - remedy: Tokens are dropped by capacity_factor alone.
    keys: ragged_buffer_factor
  - remedy: decoder_block's family fixes the architecture.
    keys: >
      mlp_activations=silu,linear dropout_rate mlp_bias
      mlp_activations_limit dense_init_scale=1 attention_type=global attention_bias attention_sink
      attention_output_dim global_head_dim global_num_kv_heads share_kv_projections *_window_size
      *_logits_soft_cap use_post_attn_norm use_post_ffw_norm use_qk_norm use_qk_clip moba
      use_double_wide_mlp use_indexer use_index_share use_lineage use_m3_model use_multimodal
      use_audio use_mrope use_untrainable_positional_embedding trainable_position_size
      *_per_layer_input num_kv_shared_layers nope_layer_interval temperature_tuning
      inhomogeneous_layer_cycle_interval=1 mtp_num_layers mhc_expansion_rate=1 engram_layers
      ds41_engram_layers model_call_mode prng_impl=unsafe_rbg
  - remedy: RoPE is set by rope_max_timescale, rope_scaling_type and rope_scaling_factor.
    keys: >
      rope_type=default rope_min_timescale=1 rope_linear_scaling_factor=1 partial_rotary_factor=1
      rope_*pairwise rope_direct_position_freqs
  - remedy: A Llama layer has no such residual. docs/memory.md lists those that it has.
    keys: >
      kv_proj=remat *_wa_proj=remat attention_out=remat
  - remedy: Training is next-token prediction or DPO, on all weights or LoRA's, at one batch size.
    keys: >
      trainable_parameters_mask
      training_objective=causal_lm enable_diloco enable_streaming_diloco enable_rampup_batch_size
      elastic_enabled enable_single_controller expansion_factor_real_data=off|1
      num_data_replicas_per_process=1 data_replica_index
  - remedy: DPO has the paper's loss, on whole prompts.
    keys: algo=dpo max_prompt_length
  - remedy: DPO has the paper's loss.
    only_with: use_dpo
    keys: dpo_label_smoothing
  - remedy: Set the template's variables in a chat_template of your own.
    only_with: use_sft use_dpo use_chat_template
    keys: chat_template_kwargs
  - remedy: Text is tokenized and gets BOS and EOS. For anything else, give rows input_ids.
    real_text: true
    keys: add_bos=true add_eos=true
  - remedy: Use dataset_type=files with train_files=GLOB, or dataset_type=synthetic.
    real_text: true
    keys: dataset_path
  - remedy: Data comes from files. Download them, and name them in train_files and train_weights.
    real_text: true
    keys: hf_path=off|json|parquet|text|csv|arrow hf_data_dir grain_train_mixture_config_path
  - remedy: Evaluation uses the training batch size, and never ends a run.
    keys: eval_per_device_batch_size target_eval_loss
  - remedy: Rows hold text or input_ids, and are split and repeated as docs/data.md describes.
    real_text: true
    keys: >
      use_truncation=true|false use_stream_chunking
      generate_padding_batch_train reset_attention_mask=true eod_mask_loss
  - remedy: The step is compiled when the run starts, for the devices present or for `topology`.
    keys: compiled_trainstep_file internal_compile*
  - remedy: The capture command writes the step's HLO, and profiler=xplane writes one trace.
    keys: dump_hlo dump_jaxpr profile_periodically_period
  - remedy: It works only inside a config file.
    keys: base_config

# Upstream's values of keys that are in the schema.
refused_values:
  attention:
    flash: Use attention=autoselected, which runs a flash kernel on a GPU.
  dataset_type:
    tfds: &files Use dataset_type=files with train_files=GLOB, or dataset_type=synthetic.
    olmo_grain: *files
    c4_mlperf: *files
  hardware:
    tpu: Use hardware=gpu, or hardware=cpu.
  opt_type:
    adam_pax: &optimizers Use opt_type=adamw or muon.
    sgd: *optimizers
  profiler:
    nsys: Use profiler=xplane.
  quantization:
    "int*": &eight_bits Use quantization=fp8 or mxfp8.
    "*fp4*": *eight_bits
    "fp8_*": *eight_bits
    nanoo_fp8: *eight_bits
  remat_policy:
    "*_quantization": Use remat_policy=minimal or minimal_with_context.
