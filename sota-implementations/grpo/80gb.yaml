# All weights of Qwen3-4B on a GPU of 80 GB, for rows of up to 2,048 tokens. It needs the 8bit extra.
model: Qwen/Qwen3-4B
env: gsm8k
chat_template_kwargs: {enable_thinking: false}
max_prompt_length: 512
max_completion_length: 1536
max_steps: 200
prompts_per_step: 32
num_generations: 8
gradient_checkpointing: true
optim: adamw_8bit
engine_memory_gb: 36
token_budget: 12288
eval_steps: 50
eval_temperature: 0
