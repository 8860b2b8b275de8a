model: target
host: 0.0.0.0
port: 8001
pipeline-parallel-size: 2
stage_layers:
- 5
- 3
stage-cores: 0|1
num_encoders: 2
num_nodes: 1
autoscaling_config:
  max_replicas: 2
worker_resources:
  stage-1: big
placement_timeout: 5
num_gpus: 0
gpu_memory_utilization: 0.8
enforce_eager: true
tensor_transport: socket
drafter: drafter
num_speculative_tokens: 2
speculative_config:
  method: eagle3
max_model_len: 100
max_num_seqs: 4
max_waiting_requests: 8
request_timeout: 9
stall_timeout: 10
drain_timeout: 11
max_num_batched_tokens: 32
mm_processor_kwargs:
  do_image_splitting: false
limit_mm_per_prompt:
  image: 4
dtype: float32
kv_cache_memory_bytes: 1000000
encoder_cache_memory_bytes: 100000
served_model_name: m
chat_template: '{{ x }}'
override_generation_config:
  temperature: 0.7
tool_call_parser: hermes
reasoning_parser: false
image_links: none
api_key: not-a-secret
allowed_origins:
- https://app.example
ray_address: auto
