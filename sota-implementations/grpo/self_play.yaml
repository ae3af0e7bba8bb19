# One model plays both sides of Nim. Held out, it plays a random opponent. See docs/agents.md.
env: nim
max_steps: 10
prompts_per_step: 3
num_generations: 32
learning_rate: 2.0e-5
