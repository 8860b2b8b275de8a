"""LoRA adapters in PEFT's format: reading them, and applying them to a model as it loads."""
