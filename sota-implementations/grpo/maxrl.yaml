# MaxRL: advantages are divided by the group's mean reward, so a prompt that is rarely solved weighs more.
scale_rewards: mean
