# Dr. GRPO: no division by the group's standard deviation, nor by an episode's length.
scale_rewards: none
aggregation: constant
epsilon_high: 0.2
