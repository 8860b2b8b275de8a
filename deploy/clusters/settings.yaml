# What the three `ray up` files serve. The keys are the flags in docs/serving.md.
model: HuggingFaceTB/SmolVLM-256M-Instruct
mm_processor_kwargs: {size: {longest_edge: 512}}
pipeline_parallel_size: 2

# 0.0.0.0 opens the port on every node. Set EYRIE_API_KEY first: see docs/deploy.md.
host: 127.0.0.1
port: 8000

# In seconds. A new worker must boot and install torch within this.
placement_timeout: 1200
