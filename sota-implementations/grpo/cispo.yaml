# CISPO: the importance weight is capped, and every token keeps its gradient. It acts from a batch's second update on.
trust_region: cispo
aggregation: token_mean
mini_batches: 2
default_model_learning_rate: 1.0e-5
