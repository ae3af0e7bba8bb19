# GDPO: with several rewards, each is normalised in its group before they are added.
multi_objective_aggregation: normalize_then_sum
