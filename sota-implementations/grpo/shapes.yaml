# Learn to see where a shape is in a picture. See docs/vision.md.
model: HuggingFaceTB/SmolVLM-256M-Instruct
env: shapes
env_options: { size: 64 }
max_pixels: 262144 # One tile of 512 x 512. The processor would make 17.
max_steps: 40
prompts_per_step: 8
num_generations: 16
scale_rewards: mean # As in MaxRL: a rare right answer weighs more, so no side is forgotten.
max_completion_length: 8
learning_rate: 2.0e-5
warmup_steps: 8 # Without it, the first update settles on one answer.
eval_prompts: 100
