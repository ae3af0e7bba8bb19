"""What takes the place of the flags of TRL, open-r1, Unsloth and ``transformers`` that rlkit does not have."""

from __future__ import annotations

from fnmatch import fnmatchcase

_INSTEAD = {
    "model_name model_name_or_path": "Use --model.",
    "dataset_name dataset_config*": "Use --data, with a file or owner/name:config.",
    "dataset_train_split dataset_test_split": "Use --split and --eval_split.",
    "dataset_prompt_column": "Use --prompt_column.",
    "dataset_num_proc dataloader_*": "Remove it: rows are tokenised as they are drawn.",
    "reward_funcs": "Use --reward, with built-in names, file.py:function or package.module:function.",
    "*_batch_size gradient_accumulation_steps": "--prompts_per_step sets the batch, and --token_budget its memory.",
    "steps_per_generation": "Use --mini_batches.",
    "max_seq_length": "Use --max_prompt_length and --max_completion_length or, on stored conversations, --max_length.",
    "bf16 fp16 torch_dtype": "Use --dtype bfloat16, float16 or float32.",
    "use_cpu": "Use --device cpu.",
    "attn_implementation use_liger_* packing": "Remove it: rlkit packs rows and chooses its kernels.",
    "gradient_checkpointing_kwargs use_gradient_checkpointing": "--gradient_checkpointing true is all that it takes.",
    "num_processes deepspeed fsdp*": "Start the run with torchrun, which shards the model.",
    "loss_type": "For GRPO and its family, use --trust_region and --aggregation, or a named --config.",
    "warmup_ratio": "Use --warmup_steps: below 1, it is a share of --max_steps.",
    "lr_scheduler_kwargs": "Use --min_lr_rate, with --lr_scheduler_type cosine or linear.",
    "model_revision": "Use --revision.",
    "chat_template_path": "Use --chat_template.",
    "push_to_hub* hub_*": "After the run: rlkit export RUN --output FOLDER --push_to_hub OWNER/NAME",
    "use_peft lora_rank max_lora_rank": "Use --lora_r.",
    "lora_dropout": "Remove it: the adapter has no dropout.",
    "use_vllm vllm_mode vllm_device fast_inference": "Use --engine vllm or vllm-server.",
    "vllm_server_*": "Use --engine vllm-server, with --engine_urls.",
    "*gpu_memory_utilization": "Use --engine_memory_gb.",
    "vllm_importance_sampling_*": "Use --engine_correction.",
    "logging_* log_level log_completions": "Remove it: every step is logged, with some of its completions.",
    "do_eval eval_strategy evaluation_strategy": "Use --eval_data or --eval_split, and --eval_steps.",
    "save_strategy": "Use --save_steps; 0 saves no checkpoint.",
    "run_name overwrite_output_dir": "Use a new --output_dir for each run, or --resume true.",
    "resume_from_checkpoint": "Run: rlkit resume FOLDER",
}


def instead_of(name: str) -> str | None:
    return next((text for names, text in _INSTEAD.items() if any(fnmatchcase(name, x) for x in names.split())), None)
