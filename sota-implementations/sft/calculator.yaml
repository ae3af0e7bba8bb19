# A short warm start for `rlkit grpo --config calculator`: enough that some episodes call the tool. See docs/tool-use.md.
demonstrations: calculator
max_steps: 2
prompts_per_step: 4
learning_rate: 5.0e-5
