"""The embedded model.

The caller's process imports `llm`, `spec` and `process`, which need nothing optional. All that is
slow, noisy or able to crash (`hub`, `cache`, `convert` and llama.cpp) runs in `worker`, a child.
"""

from haltwise.providers.local.llm import LocalLLM
from haltwise.providers.local.process import LocalServer

__all__ = ["LocalLLM", "LocalServer"]
