# Grade-school maths, from the hub. For your own copy, add --data train.jsonl --eval_data test.jsonl.
env: gsm8k
max_completion_length: 256
max_steps: 100
default_model_learning_rate: 5.0e-6
eval_prompts: 200
eval_temperature: 0
