"""A support backend for many tenants, which keeps each chat's history in a table of its own.

Serve it with `python examples/support_backend.py`, and then:

    curl -N localhost:8000/chats/1 -H 'Authorization: Bearer ann' --json '{"text": "Refund order 7"}'
    curl -N localhost:8000/chats/1 -H 'Authorization: Bearer ann' --json '{"approvals": {"ID": true}}'
"""

import sqlite3
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from offline import live_or_scripted
from pydantic import BaseModel

from symloop import Agent, Budget, Context, Session, SessionError, server_sent_events, tool
from symloop.simulator import Call


class Customer(BaseModel):
    name: str
    tenant: str
    language: str


class Answer(BaseModel):
    text: str
    needs_a_person: bool


class Turn(BaseModel):
    text: str | None = None
    approvals: dict[str, bool] | None = None


# These two stand in for your own sign-in and your own handbook.
CUSTOMERS = {
    "Bearer ann": Customer(name="ann", tenant="acme", language="English"),
    "Bearer bo": Customer(name="bo", tenant="globex", language="Swedish"),
}
HANDBOOK = "Help customers with their orders. Refund an order only when you are asked to. " * 60


def house_rules(context: Context[Customer]) -> str:
    return f"You speak for {context.deps.tenant}. Answer in {context.deps.language}."


class Support(Agent[Customer, Answer]):
    instructions = [HANDBOOK, house_rules]
    budget = Budget(usd=50, name="tenant-monthly", per="tenant", period="month")
    max_output_tokens = 1000
    keep_open = True

    @tool(approval=True)
    async def refund(self, context: Context[Customer], order: int) -> str:
        """Refund one of this customer's orders."""
        return f"Order {order} of {context.user} is refunded."


def create_app(agent: Support, database: sqlite3.Connection) -> FastAPI:
    database.execute("CREATE TABLE IF NOT EXISTS chats (user, id, history, PRIMARY KEY (user, id))")

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        yield
        await agent.shut_down()

    app = FastAPI(lifespan=lifespan)

    @app.post("/chats/{chat_id}")
    async def take_turn(chat_id: str, turn: Turn, authorization: Annotated[str, Header()]) -> StreamingResponse:
        if not (customer := CUSTOMERS.get(authorization)):
            raise HTTPException(401)
        key = (customer.name, chat_id)
        (history,) = database.execute("SELECT history FROM chats WHERE user = ? AND id = ?", key).fetchone() or [None]

        def save(session: Session) -> None:
            # Of two requests that read the same history only one may write, so a double click refunds once.
            nonlocal history
            read, written = history, session.to_json()
            upsert = "INSERT INTO chats VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET history = ? WHERE history = ?"
            with database:
                if not database.execute(upsert, (*key, written, written, read)).rowcount:
                    raise SessionError("Another request has changed this chat.")
            history = written

        events = agent.stream(
            turn.text,
            session=Session.from_json(history) if history else Session(chat_id, customer.name),
            approvals=turn.approvals,
            deps=customer,
            tags={"tenant": customer.tenant},
            on_save=save,
        )
        return StreamingResponse(server_sent_events(events), media_type="text/event-stream")

    return app


def script(request):
    if "refund" in request.prompt.lower() and not any("refunded" in result for result in request.results):
        return Call("refund", {"order": 7})
    return Call("final_answer", {"text": "That is done. Is there anything else?", "needs_a_person": False})


if __name__ == "__main__":
    support = Support(model=live_or_scripted(script), store="sqlite:///ledger.db")
    uvicorn.run(create_app(support, sqlite3.connect("chats.db")))
