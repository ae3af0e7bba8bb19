# DPPO: a token stops learning once its probability has moved 0.15 from the engine's. Rare tokens are not held back.
objective: dppo_tv
engine_correction_max: 20
mini_batches: 2
default_model_learning_rate: 1.0e-5
