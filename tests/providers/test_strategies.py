"""`check_strategy` draws its models at random. Here each built-in meets each set of rules for certain."""

import pytest

from symloop.cache import CachePolicy, resolve_policy
from symloop.cache.strategy import supports
from symloop.models import find_model
from symloop.testing import check_strategy
from symloop.testing.generators import MODELS


@pytest.mark.parametrize("name", ["off", "prefix", "automatic", "sticky", "ladder", "adaptive"])
def test_each_strategy_keeps_every_providers_rules(name):
    strategy = resolve_policy(request=CachePolicy(name)).strategy
    models = [model for model in MODELS if supports(strategy, find_model(model).rules)]
    assert len(models) >= len(MODELS) - 2  # A managed cache takes no markers, and Bedrock no automatic one.
    for model in models:
        check_strategy(name, models=[model], examples=5)
