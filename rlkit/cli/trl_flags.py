"""What takes the place of the flags of TRL and ``transformers`` that rlkit does not have."""

from __future__ import annotations

from fnmatch import fnmatchcase

_INSTEAD = {
    "model_name_or_path": "Use --model.",
    "dataset_name dataset_config": "Use --data, with a file or owner/name:config.",
    "dataset_train_split dataset_test_split": "Use --split and --eval_split.",
    "reward_funcs": "Use --reward.",
    "*_batch_size gradient_accumulation_steps": "--prompts_per_step sets the batch, and --token_budget its memory.",
    "steps_per_generation": "Use --mini_batches.",
    "num_train_epochs": "Use --max_steps: an epoch is the number of rows / --prompts_per_step.",
    "bf16 fp16 torch_dtype": "Use --dtype bfloat16 or float32.",
    "use_cpu": "Use --device cpu.",
    "loss_type": "For GRPO and its family, use --trust_region and --aggregation, or a named --config.",
    "warmup_ratio": "Use --warmup_steps: below 1, it is a share of --max_steps.",
    "model_revision": "Use --revision.",
    "chat_template_path": "Use --chat_template.",
    "push_to_hub hub_model_id": "After the run: rlkit export RUN --output FOLDER --push_to_hub OWNER/NAME",
    "use_peft": "Use --lora_r.",
    "lora_dropout": "The adapter has no dropout.",
    "use_vllm vllm_mode": "Use --engine vllm or vllm-server.",
    "vllm_server_*": "Use --engine vllm-server, with --engine_urls.",
    "vllm_gpu_memory_utilization": "Use --engine_memory_gb.",
    "vllm_importance_sampling_*": "Use --engine_correction.",
    "optim adam_*": "For another optimiser or its settings, use Learner(optimizer=...) in Python.",
    "logging_steps logging_strategy log_completions": "Every step is logged, with some of its completions.",
    "eval_strategy save_strategy": "Use --eval_steps and --save_steps.",
    "resume_from_checkpoint": "Run: rlkit resume FOLDER",
}


def instead_of(name: str) -> str | None:
    return next((text for names, text in _INSTEAD.items() if any(fnmatchcase(name, x) for x in names.split())), None)
