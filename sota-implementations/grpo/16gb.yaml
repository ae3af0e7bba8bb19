# Qwen3-4B with QLoRA on a GPU of 16 GB, for rows of up to 2,048 tokens. It needs the qlora extra.
model: Qwen/Qwen3-4B
env: gsm8k
chat_template_kwargs: {enable_thinking: false}
max_prompt_length: 512
max_completion_length: 1536
max_steps: 200
prompts_per_step: 8
num_generations: 8
gradient_checkpointing: true
lora_r: 16
load_in_4bit: true
engine_memory_gb: 7
eval_steps: 50
eval_temperature: 0
