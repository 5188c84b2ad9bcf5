"""These run in .venv-sglang, which `make test-engines` builds."""

import tests.engines  # noqa: F401  It sets the variables that SGLang reads when it is imported.
