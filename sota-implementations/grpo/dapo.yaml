# DAPO: a higher upper clip, a token mean, dynamic sampling and a penalty for overlong answers.
epsilon: 0.2
epsilon_high: 0.28
aggregation: token_mean
refills: 2
# The paper penalises the last fifth of the length limit, by up to 1. Its rewards are -1 and 1, and these 0 and 1.
overlong_length: 0.2
overlong_penalty: 0.5
mini_batches: 2
default_model_learning_rate: 1.0e-5
