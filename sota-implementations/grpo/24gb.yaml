# Qwen3-8B with LoRA on a GPU of 24 GB, for rows of up to 2,048 tokens. It needs the lora extra.
model: Qwen/Qwen3-8B
env: gsm8k
chat_template_kwargs: {enable_thinking: false}
max_prompt_length: 512
max_completion_length: 1536
max_steps: 200
prompts_per_step: 8
num_generations: 8
gradient_checkpointing: true
lora_r: 16
engine_memory_gb: 4.5
token_budget: 2048
eval_steps: 50
eval_temperature: 0
