# Chat data on one GPU of 80 GB. With less memory, add --gradient_checkpointing true, or LoRA.
model: Qwen/Qwen2.5-1.5B-Instruct
data: trl-lib/Capybara
eval_split: test
max_length: 4096
max_steps: 240
prompts_per_step: 64
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_steps: 20
eval_steps: 60
