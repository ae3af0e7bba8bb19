# RLOO: REINFORCE on whole episodes, against the mean reward of the group's other episodes, with the KL in the reward.
baseline: leave_one_out
scale_rewards: none
aggregation: constant
beta: 0.005
kl_in: reward
