# The base of every `rlkit sft` run. A --config file overrides it, and flags override both.
# With no --data, the data is generated sums with their answers.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_steps: 30
prompts_per_step: 16
default_model_learning_rate: 5.0e-5
seed: 0
