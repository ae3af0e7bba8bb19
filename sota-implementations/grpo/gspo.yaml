# GSPO: one ratio for each episode, and a far narrower clip. It acts from a batch's second update on.
importance_sampling_level: sequence
epsilon: 3.0e-4
epsilon_high: 4.0e-4
aggregation: sequence_mean
mini_batches: 4
default_model_learning_rate: 1.0e-5
