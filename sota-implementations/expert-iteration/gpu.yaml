# GSM8K on one GPU of 80 GB. With less memory, add --gradient_checkpointing true, or LoRA.
model: Qwen/Qwen2.5-1.5B-Instruct
env: gsm8k
max_completion_length: 512
max_steps: 200
prompts_per_step: 64
num_generations: 8
keep_best: 2
learning_rate: 2.0e-6
eval_steps: 50
eval_temperature: 0
