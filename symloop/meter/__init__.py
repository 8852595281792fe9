"""The way in for an application with its own loop: a meter in the HTTP transport of its client.

Start with `meter.py`, and then `exchange.py`, which takes one request through these steps:

1. `body.py` splits the JSON, and `item_reader.py` reads the parts that it has not seen before into blocks with no text.
2. `conversations.py` finds the earlier request that this one goes on from.
3. `metering` places the markers and takes the hold, and `request.py` writes both into the body.
4. `relay.py` passes the reply on as it comes, and reads its usage for the settlement.
"""

from symloop.meter.meter import Meter

__all__ = ["Meter"]
