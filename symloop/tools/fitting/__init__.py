"""Tool schemas in the form that a provider accepts. One schema that it refuses would fail every request.

Fitting has two stages. `portable_schema` makes the changes that every provider needs: JSON Schema 2020-12, with a
plain object at the top. `fit_tools` then makes those that the model's rules ask for. A change may let the schema
accept more than it did, and never less, since the tool still checks its own arguments. A schema that needs no change
keeps its bytes, and so its cache entry.
"""

from symloop.tools.fitting.names import plain_names
from symloop.tools.fitting.portable import UnusableSchema, portable_schema, unusable_schema, why_unusable
from symloop.tools.fitting.providers import fit_tools

__all__ = ["UnusableSchema", "fit_tools", "plain_names", "portable_schema", "unusable_schema", "why_unusable"]
