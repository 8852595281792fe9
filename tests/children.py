"""Child processes that start in milliseconds, from a server that has done the slow imports and nothing else."""

import multiprocessing

CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["anthropic", "openai", "aiohttp", "genai_prices.data", "symloop.tools.schemas"])
