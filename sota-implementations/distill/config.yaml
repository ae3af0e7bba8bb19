# The base of every `rlkit distill` run. A --config file overrides it, and flags override both.
# With no data and no env, the prompts are generated two-digit sums, whose reward is only reported.
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: HuggingFaceTB/SmolLM2-360M-Instruct
max_steps: 20
prompts_per_step: 8
num_generations: 4
default_model_learning_rate: 2.0e-5
seed: 0
