"""The HTTP routes. Each takes `AsUser` or is for the admin only, apart from the page and the health checks."""

from symloop.server.routes import budgets, models, operations, preferences, sessions

ROUTERS = (models.router, preferences.router, sessions.router, budgets.router, operations.router)
