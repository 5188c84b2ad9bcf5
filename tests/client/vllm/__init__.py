"""These run in .venv-vllm, which `make test-engines` builds."""

import tests.engines  # noqa: F401  It sets the variables that vLLM reads when it is imported.
