"""The one way that money is spent: place markers, reserve, send, parse, settle.

Start with `call.py`. Nothing here knows of agents, runs or sessions. A caller brings a `MeteredRequest`, a `Payer` with
the budgets that apply, and whatever it wants saved with the settlement.
"""

from symloop.metering.abandoned import finish_abandoned_calls
from symloop.metering.call import PaidCall, Receipt
from symloop.metering.corrections import load_corrections
from symloop.metering.keep_alive import KeepAlive
from symloop.metering.learning import StoredLearning
from symloop.metering.payer import Labels, Outbox, Payer, UsageObserver
from symloop.metering.plausibility import least_tokens
from symloop.metering.quote import Quote
from symloop.metering.request import FollowUp, MarkedBody, MeteredRequest, PromptSize, Terms
from symloop.metering.retries import with_retries
from symloop.metering.settlement import settlement_for

__all__ = [
    "FollowUp",
    "KeepAlive",
    "Labels",
    "MarkedBody",
    "MeteredRequest",
    "Outbox",
    "PaidCall",
    "Payer",
    "PromptSize",
    "Quote",
    "Receipt",
    "StoredLearning",
    "Terms",
    "UsageObserver",
    "finish_abandoned_calls",
    "least_tokens",
    "load_corrections",
    "settlement_for",
    "with_retries",
]
