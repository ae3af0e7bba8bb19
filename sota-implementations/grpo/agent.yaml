# A tool loop on the OpenAI SDK learns to call its tool. It needs the package openai. See docs/agents.md.
env: calculator
agent: rlkit.envs.builtin.sdk_agent:solve
max_steps: 4
prompts_per_step: 4
num_generations: 8
max_completion_length: 56
max_turns: 2
learning_rate: 2.0e-5
