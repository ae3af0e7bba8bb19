# The base of every `rlkit grpo` run. A --config file overrides it, and flags override both.
# With no data and no env, the task is generated two-digit sums.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_steps: 30
prompts_per_step: 8
num_generations: 8
temperature: 1.0
default_model_learning_rate: 2.0e-5
seed: 0
