"""The scheduler: which tokens run in each step, and which KV pages and images they hold."""
