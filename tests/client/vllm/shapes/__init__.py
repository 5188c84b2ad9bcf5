"""vLLM as it runs in production: beside other connectors, disaggregated, and in parallel."""
