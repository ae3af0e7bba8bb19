# Score centering: the engine's expected score is subtracted, so that stale or rounded rollouts cause no drift.
objective: score_centering
engine_correction_max: 2
