"""The HTTP routes. Each takes `AsUser` or is for the admin only, apart from the page and the health checks."""

from symloop.server.routes import budgets, charges, models, operations, overview, preferences, sessions, users

# A session's id may have slashes in it, so the routes below a session must come before that of the session itself.
ROUTERS = (
    models.router,
    preferences.router,
    sessions.router,
    budgets.router,
    charges.router,
    overview.router,
    users.router,
    operations.router,
)
