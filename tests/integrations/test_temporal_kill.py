"""Real workers, stopped by signals. Runs in every state share each stop, since starting a worker is slow."""

import asyncio
import os
from collections import defaultdict

import pytest

from symloop import Budget, Outcome
from symloop.simulator import Call, Simulator
from symloop.store import Keys, open_store
from symloop.temporal import DurableAgent
from tests.children import CHILDREN
from tests.integrations.clerk import Clerk, run_worker
from tests.integrations.processes import lines, until
from tests.kit import assert_each_reads_the_last


class Fleet:
    """Workers with a signing key each. A run's prompt and session are the name of what its second reply does."""

    def __init__(self, folder, store, address):
        self.folder, self.store, self.address = folder, store, address
        self.sim, self.requests, self.workers = Simulator(self.script), defaultdict(list), []
        self.slow = folder / "slow"
        self.slow.touch()

    async def script(self, request):
        self.requests[request.prompt].append(request)
        if request.step == 1 and request.prompt == "think":
            await until(lambda: not self.slow.exists())
        elif request.step == 1:
            return Call(request.prompt.split("-")[0])
        return Call("lookup", {"order": 1}) if request.step < 2 else "Done."

    def start_worker(self):
        keys = self.folder / f"keys-{len(self.workers)}"
        environment = (
            os.environ | self.sim.environ(self.url) | {"FOLDER": str(self.folder), "SYMLOOP_KEY_DIR": str(keys)}
        )
        arguments = [f"{Clerk.__module__}:Clerk", "--store", self.store, "--address", self.address]
        arguments += ["--task-queue", self.folder.name]
        self.workers.append(CHILDREN.Process(target=run_worker, args=(arguments, environment, self.folder / "log")))
        self.workers[-1].start()
        return self.workers[-1]

    async def start_runs(self, *names, **options):
        durable = await DurableAgent.connect(Clerk(store=self.store), self.address, task_queue=self.folder.name)
        return {name: await durable.start(name, session=name, user=self.folder.name, **options) for name in names}

    def times_run(self, name):
        return len(lines(self.folder / name))

    async def assert_ledger_verifies(self):
        folders = [None, *self.folder.glob("keys-*")]
        assert (await open_store(self.store).verify(keys=[Keys(folder).public() for folder in folders])).ok


@pytest.fixture
def store(request, tmp_path):
    is_postgres = getattr(request, "param", None) == "postgres"
    return request.getfixturevalue("postgres_url") if is_postgres else f"sqlite:///{tmp_path}/agent.db"


@pytest.fixture
async def fleet(store, tmp_path, temporal_address):
    fleet = Fleet(tmp_path, store, temporal_address)
    with fleet.sim.serve() as fleet.url:
        yield fleet
        for worker in fleet.workers:
            worker.kill()
            worker.join()
    print(*lines(tmp_path / "log"), sep="\n")
    await open_store(fleet.store).close()


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_another_worker_finishes_runs_killed_in_a_model_call_a_tool_and_an_approval(fleet, monkeypatch):
    monkeypatch.setattr("symloop.store.backends.postgres.GRACE_S", 1.0)  # As in the workers.
    first, budget = fleet.start_worker(), Budget(usd=10)
    names = ("think", "ship", "track", "refund", "refund-under-way")
    runs = await fleet.start_runs(*names, budget=budget, heartbeat_timeout_s=2)
    (waiting,), (approved,) = [await runs[name].approvals() for name in ("refund", "refund-under-way")]
    await runs["refund-under-way"].decide({approved.id: True})
    await until(lambda: all(map(fleet.times_run, ("ship", "track", "refund-under-way"))))
    await until(lambda: len(fleet.requests["think"]) == 2)
    first.kill()
    first.join()
    fleet.slow.unlink()
    fleet.start_worker()

    assert await runs["refund"].approvals() == (waiting,)
    await runs["refund"].decide({waiting.id: True})
    results = {name: await run.result() for name, run in runs.items()}
    assert {(each.outcome, each.output, each.steps) for each in results.values()} == {(Outcome.DONE, "Done.", 3)}
    assert [fleet.times_run(name) for name in names] == [0, 1, 2, 1, 1]
    told = {name: fleet.requests[name][-1].results[0] for name in names}
    assert "unknown" in told["ship"] and "unknown" in told["refund-under-way"]
    assert told["track"] == told["refund"] == "Worked."

    for name, result in results.items():
        requests = fleet.requests[name]
        assert [request.step for request in requests] == ([0, 1, 1, 2] if name == "think" else [0, 1, 2])
        assert [message.text for message in result.session.messages].count(name) == 1
        assert_each_reads_the_last(requests)
        lost = requests.pop(1).cost if name == "think" else 0
        assert result.cost == sum(request.cost for request in requests)
        assert result.uncertain_cost >= lost and bool(result.uncertain_cost) == bool(lost)
    store = open_store(fleet.store)
    (pot,) = [balance for balance in await store.balances() if balance.limit_pico]
    assert pot.spent.usd == sum(result.cost for result in results.values())
    assert pot.spent.usd < fleet.sim.bill <= pot.spent.usd + pot.uncertain.usd
    assert await store.holds() == []
    await fleet.assert_ledger_verifies()


async def test_a_terminated_worker_finishes_the_step_and_hands_over(fleet):
    first = fleet.start_worker()
    runs = await fleet.start_runs("ship", "think")
    await until(lambda: fleet.times_run("ship") and len(fleet.requests["think"]) == 2)
    first.terminate()
    fleet.start_worker()
    await until(lambda: sum("Serving" in line for line in lines(fleet.folder / "log")) == 2)
    fleet.slow.unlink()
    results = await asyncio.gather(*(run.result() for run in runs.values()))
    await until(lambda: first.exitcode is not None)
    assert first.exitcode == 0
    assert [(each.output, each.steps, each.uncertain_cost) for each in results] == [("Done.", 3, 0)] * 2
    assert fleet.requests["ship"][-1].results == ["Worked."]
    assert sum(each.cost for each in results) == fleet.sim.bill
    assert len(list(fleet.folder.glob("keys-*/signing-key"))) == 2  # Each worker has paid for something.
    await fleet.assert_ledger_verifies()
