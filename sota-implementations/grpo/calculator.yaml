# Learn to multiply with a tool. Start from the export of `rlkit sft --config calculator`. See docs/tool-use.md.
env: calculator
max_steps: 15
prompts_per_step: 4
num_generations: 8
max_completion_length: 64
max_turns: 2
learning_rate: 2.0e-5
