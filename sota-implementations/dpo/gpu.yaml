# UltraFeedback on one GPU of 80 GB. With less memory, add --gradient_checkpointing true, or LoRA.
model: Qwen/Qwen2.5-1.5B-Instruct
data: trl-lib/ultrafeedback_binarized
eval_split: test
max_length: 2048
max_steps: 900
prompts_per_step: 64
learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_steps: 90
eval_steps: 150
