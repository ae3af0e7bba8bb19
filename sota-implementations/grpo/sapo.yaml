# SAPO: a sigmoid gate in the place of the clip. It acts from a batch's second update on.
trust_region: sapo
aggregation: sequence_mean
mini_batches: 2
default_model_learning_rate: 1.0e-5
