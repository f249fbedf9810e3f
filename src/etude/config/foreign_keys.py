"""What etude calls the settings of TRL and verl, for the message that refuses one of theirs."""

from collections.abc import Collection

# The keys of etude's that docs/from-trl-and-verl.md translates, and the others' names for them.
_NAMES = {
    "out": "output_dir default_local_dir",
    "model": "model_name_or_path model_name model.path",
    "method": "adv_estimator policy_loss.loss_mode",
    "steps": "max_steps total_training_steps",
    "epochs": "num_train_epochs total_epochs",
    "precision": "bf16 fp16 dtype torch_dtype",
    "compile": "torch_compile use_torch_compile use_liger_kernel",
    "lora.four_bit": "load_in_4bit quantization_config",
    "opd.on_policy": "lmbda",
    "dpo.loss": "loss_type",
    "dpo.label_smoothing": "label_smoothing",
    "dpo.margin": "simpo_gamma",
    "dpo.nll_coef": "rpo_alpha cpo_alpha loss_weights",
    "kto.good_weight": "desirable_weight",
    "kto.bad_weight": "undesirable_weight",
    "reward_model.center_coef": "center_rewards_coefficient",
    "grpo.dual_clip": "clip_ratio_c delta",
    "trackers": "report_to logger",
    "rewards": "reward_funcs reward_weights reward_model_name_or_path reward_model.model.path "
    "custom_reward_function.path custom_reward_function.name",
    "data.train": "train_dataset dataset_name train_files",
    "data.eval": "eval_dataset val_files",
    "data.columns": "prompt_key dataset_text_field image_key",
    "data.shuffle": "shuffle_dataset",
    "data.turns": "completion_only_loss assistant_only_loss",
    "data.max_length": "max_prompt_length max_seq_length filter_overlong_prompts",
    "data.chat_template": "chat_template_path",
    "data.template_options": "chat_template_kwargs apply_chat_template_kwargs",
    "env.tools": "tool_config_path",
    "env.factory": "environment_factory",
    "env.max_turns": "max_tool_calling_iterations max_assistant_turns",
    "sample.prompts": "generation_batch_size train_batch_size batch_size "
    "per_device_train_batch_size",
    "sample.group_size": "num_generations rollout.n",
    "sample.max_new_tokens": "max_completion_length max_response_length max_tokens",
    "sample.engine": "use_vllm rollout.name",
    "sample.importance_cap": "vllm_importance_sampling_clip_max rollout_is_threshold",
    "sample.importance_level": "vllm_importance_sampling_mode rollout_is",
    "sample.importance_mode": "vllm_importance_sampling_mode",
    "vllm.url": "vllm_mode vllm_server_base_url vllm_server_host vllm_server_port",
    "vllm.memory": "vllm_gpu_memory_utilization gpu_memory_utilization",
    "vllm.tensor_parallel": "vllm_tensor_parallel_size tensor_model_parallel_size",
    "vllm.sleep": "vllm_enable_sleep_mode",
    "teacher.model": "teacher_model_name_or_path teacher_model",
    "moe.balance": "router_aux_loss_coef",
    "optim.lr": "learning_rate actor.optim.lr",
    "optim.decay": "lr_scheduler_type",
    "optim.warmup_steps": "warmup_ratio lr_warmup_steps",
    "optim.betas": "adam_beta1 adam_beta2",
    "optim.eps": "adam_epsilon",
    "optim.max_grad_norm": "grad_clip",
    "optim.minibatches": "steps_per_generation gradient_accumulation_steps ppo_mini_batch_size",
    "optim.passes": "num_iterations ppo_epochs num_ppo_epochs",
    "optim.token_budget": "per_device_train_batch_size ppo_max_token_len_per_gpu "
    "ppo_micro_batch_size_per_gpu",
    "optim.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "lora.rank": "lora_r lora_rank lora.r peft_config use_peft",
    "lora.alpha": "lora_alpha",
    "lora.targets": "lora_target_modules target_modules",
    "eval.every": "eval_steps eval_strategy test_freq",
    "eval.samples": "num_generations_eval val_kwargs.n",
    "eval.temperature": "val_kwargs.temperature",
    "checkpoint.every": "save_steps save_strategy save_freq",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep",
    "checkpoint.best": "metric_for_best_model greater_is_better load_best_model_at_end",
    "parallel.shard_size": "fsdp_size",
    "parallel.context": "ulysses_sequence_parallel_size context_parallel_size cp_size",
    "parallel.tensor": "tp_size",
    "parallel.experts": "expert_model_parallel_size ep_size",
    "grpo.kl_coef": "beta use_kl_loss kl_loss_coef",
    "grpo.kl_reward_coef": "beta use_kl_in_reward kl_ctrl.kl_coef",
    "grpo.clip_low": "epsilon clip_ratio_low",
    "grpo.clip_high": "epsilon_high clip_ratio_high",
    "grpo.cispo_cap": "epsilon_high",
    "grpo.normalize_std": "scale_rewards norm_adv_by_std_in_grpo",
    "grpo.average": "loss_type loss_agg_mode",
    "grpo.ratio": "importance_sampling_level",
    "grpo.entropy_coef": "entropy_coef entropy_coeff",
    "grpo.reference_refresh": "sync_ref_model ref_model_sync_steps",
    "dpo.beta": "beta",
    "kto.beta": "beta",
    "opd.divergence": "beta",
    "ppo.kl_reward_coef": "use_kl_in_reward kl_ctrl.kl_coef",
    "ppo.kl_control": "kl_ctrl.type",
    "ppo.kl_target": "kl_ctrl.target_kl",
    "ppo.kl_horizon": "kl_ctrl.horizon",
    "ppo.discount": "gamma",
    "ppo.gae_lambda": "lam",
    "ppo.critic": "critic.model.path",
    "ppo.critic_lr": "critic.optim.lr",
    "ppo.value_clip": "cliprange_value",
    "sdpo.divergence": "distillation_mode",
    "sdpo.jsd_beta": "distillation_alpha",
    "sdpo.top_k": "distillation_topk distillation_add_tail",
    "sdpo.importance_clip": "distillation_is_clip",
    "sdpo.grpo_weight": "distillation_weight",
    "sdpo.teacher": "teacher_model_kind",
    "sdpo.teacher_rate": "teacher_update_rate",
    "sdpo.hints": "use_successful_as_teacher include_environment_feedback",
    "sdpo.success_threshold": "success_reward_threshold",
    "sdpo.max_prompt_tokens": "max_reprompt_len",
}
_NEEDLESS = {
    "resume_from_checkpoint": "The same command again resumes a run.",
    "disable_dropout lora_dropout": "Dropout is always off.",
    "precompute_ref_log_probs": "The reference reads each of the data's replies once.",
    "push_to_hub hub_model_id": "Afterwards, run: etude export RUN DIR --push USER/NAME",
    "packing padding_free": "Batches have no padding.",
    "n_gpus_per_node nnodes deepspeed fsdp": "Use --nproc, or torchrun, for several GPUs.",
}


def advice_for(key: str, known: Collection[str]) -> str | None:
    """`known` are the keys that could stand there; a method's name stands for its whole table."""

    def match(names: str) -> int:
        return max((len(n) for n in names.split() if f".{key}".endswith(f".{n}")), default=0)

    for names, why in _NEEDLESS.items():
        if match(names):
            return f"etude does not need it. {why}"
    best = max(map(match, _NAMES.values()))
    found = [ours for ours, names in _NAMES.items() if best and match(names) == best]
    if found := [ours for ours in found if ours in known or ours.partition(".")[0] in known]:
        choose = ", whichever is meant" * (len(found) > 1)
        return f"In etude that is {' or '.join(map(repr, found))}{choose}."
    return None
