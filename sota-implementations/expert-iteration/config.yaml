# The base of every `rlkit expert-iteration` run. A --config file overrides it, and flags override both.
# With no --data, the task is generated two-digit sums.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_steps: 30
prompts_per_step: 16
num_generations: 8
default_model_learning_rate: 3.0e-5
seed: 0
