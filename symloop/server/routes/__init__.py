"""The HTTP routes. Each takes `AsUser` or is for the admin only, apart from the page and the health checks."""

from symloop.server.routes import budgets, models, operations, preferences, sessions

# A session's id may have slashes in it, so the routes below a session must come before that of the session itself.
ROUTERS = (models.router, preferences.router, sessions.router, budgets.router, operations.router)
