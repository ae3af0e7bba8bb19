# The base of every `rlkit dpo` run. A --config file overrides it, and flags override both.
# With no --data, the data is generated sums, each with a right and a wrong reply.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_steps: 40
prompts_per_step: 16
default_model_learning_rate: 2.0e-5
seed: 0
