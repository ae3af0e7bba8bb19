# ScaleRL: async rollouts up to 8 steps old, each trained once. CISPO's weight is then learner / engine, up to a cap.
max_staleness: 8
engine_correction_max: 5
aggregation: group_mean
scale_rewards: batch
mask_zero_advantage: true
curriculum: difficulty
default_model_learning_rate: 1.0e-5
