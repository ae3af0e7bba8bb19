# REINFORCE++: each token's return, with the KL in the reward, normalised over the batch. It needs no groups.
baseline: batch
prompts_per_step: 64
num_generations: 1
epsilon_high: 0.2
beta: 0.005
kl_in: reward
