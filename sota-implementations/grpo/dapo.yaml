# DAPO: a higher upper clip, a token mean, dynamic sampling and a penalty for overlong answers.
epsilon: 0.2
epsilon_high: 0.28
aggregation: token_mean
refills: 2
# The paper penalises the last fifth of the length limit, which is 20 on the default task. Scale this with yours.
overlong_length: 4
mini_batches: 2
learning_rate: 1.0e-5
