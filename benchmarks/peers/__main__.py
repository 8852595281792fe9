"""Runs every contender against a model on loopback, and prints the tables of docs/performance.md."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.peers import canned
from benchmarks.peers.threads import SimulatorWithThreads
from symloop.simulator import Call
from symloop.simulator.loopback import serve

FRAMEWORKS = {
    "anthropic": ["tool_runner", "agno", "langchain", "pydantic_ai"],
    "openai": ["openai_agents", "agno", "langchain", "pydantic_ai"],
    "openai-chat": ["openai_agents", "agno", "langchain", "pydantic_ai"],
}
QUIET = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "DO_NOT_TRACK": "1",
}
TOKEN_LIMIT = 100_000


class Bench:
    def __init__(self, peers_python, only):
        self.peers_python, self.only = peers_python, only
        self.first_request_at = None

    def script(self, request):
        self.first_request_at = self.first_request_at or time.time()
        if request.prompt == "long":
            return "twelve bytes" * 1000
        asked = request.prompt.split()[0]
        remaining = int(asked) - request.step - 2 if asked.isdigit() else -1
        if remaining < 0:
            return "Done."
        return Call(f"look_up_{request.step % 20}", {"query": f"bay {request.step}", "remaining": remaining})

    def measure(self, kind, contender, protocol, *sizes):
        """The process's own figure, the simulator that served it, and when it was started."""
        sim, self.first_request_at = SimulatorWithThreads(self.script, keep_requests=False), None
        python = sys.executable if contender.startswith("symloop") else self.peers_python
        command = [python, "-m", "benchmarks.peers.measure", kind, contender, protocol, *map(str, sizes)]
        server = serve(canned.handle, 0) if kind in ("cpu", "memory") else sim.serve()
        with server as url, tempfile.TemporaryDirectory() as home:
            environment = os.environ | QUIET | sim.environ(url) | {"XDG_DATA_HOME": home, "XDG_CONFIG_HOME": home}
            started_at = time.time()
            printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(printed.splitlines()[-1]), sim, started_at

    def table(self, title, columns, ours, peers):
        """`columns` maps a heading to a function of the contender. Lower is better in all."""
        print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
        rows = {}
        for name in (*ours, *peers):
            if not self.only or name in self.only:
                rows[name] = [figure(name) for figure in columns.values()]
                print(f"| {name} | {' | '.join(f'{value:.3g}' for value in rows[name])} |", flush=True)
        best = [min(column) for column in zip(*(rows[name] for name in peers if name in rows), strict=True)]
        for name in ours:
            if best and name in rows:
                ratios = (f"**{value / least:.2f}**" for value, least in zip(rows[name], best, strict=True))
                print(f"| {name} / best peer | {' | '.join(ratios)} |", flush=True)

    def figure(self, kind, protocol, *sizes):
        return lambda contender: self.measure(kind, contender, protocol, *sizes)[0]

    def cpu(self, protocols):
        for protocol in protocols:
            columns = {str(steps): self.figure("cpu", protocol, steps, 1) for steps in (8, 64, 256)}
            columns["100 runs of 16"] = self.figure("cpu", protocol, 16, 100)
            self.table(f"CPU ms per request, {protocol}", columns, ["symloop", "symloop_sqlite"], FRAMEWORKS[protocol])

    def growth(self, protocols):
        columns = {str(steps): self.figure("cpu", protocols[0], steps, 1) for steps in (64, 1024)}
        self.table(f"CPU ms per request, {protocols[0]}", columns, ["symloop", "symloop_sqlite"], [])

    def stream(self, protocols):
        columns = {protocol: self.figure("stream", protocol) for protocol in protocols}
        self.table("CPU ms per 1,000-delta reply", columns, ["symloop_stream"], ["sdk_stream"])

    def memory(self, protocols):
        columns = {"resident MB": self.figure("memory", protocols[0], 8, 1000)}
        self.table("1,000 conversations of 8", columns, ["symloop"], FRAMEWORKS[protocols[0]])

    def start(self, protocols):
        for protocol in protocols[:2]:

            def first_request_s(contender, protocol=protocol):
                *_, started_at = self.measure("once", contender, protocol, 1)
                return self.first_request_at - started_at

            columns = {
                "s to the first request": lambda name: statistics.median(first_request_s(name) for _ in range(5))
            }
            self.table(f"Cold start, {protocol}", columns, ["symloop"], FRAMEWORKS[protocol])
        print()
        timed_import = "import time; t = time.perf_counter(); import symloop; print(time.perf_counter() - t)"
        imports = [float(subprocess.check_output([sys.executable, "-c", timed_import])) for _ in range(9)]
        helps = [_seconds([sys.executable, "-m", "symloop", "--help"]) for _ in range(9)]
        print(f"import symloop: {1000 * statistics.median(imports):.0f} ms")
        print(f"symloop --help: {1000 * statistics.median(helps):.0f} ms")

    def bill(self, protocols):
        for protocol in protocols[:2]:
            columns = {"USD": lambda name, p=protocol: float(self.measure("once", name, p, 64)[1].bill)}
            self.table(f"Simulated bill of 64 iterations, {protocol}", columns, ["symloop"], FRAMEWORKS[protocol])

    def long(self, protocols):
        columns = {"USD": lambda name: float(self.measure("long", name, protocols[0], 300, 6000)[1].bill)}
        peers = ["langchain", "langchain_editing"]
        self.table("Simulated bill of 300 steps with 6 KB results", columns, ["symloop", "symloop_trim"], peers)

    def overshoot(self, protocols):
        def spent_percent(name):
            return 100 * self.measure("limited", name, protocols[0], TOKEN_LIMIT, 50)[1].billed_tokens / TOKEN_LIMIT

        # Of these peers only pydantic-ai has a token limit that runs can share.
        self.table(
            "50 runs sharing 100,000 tokens", {"% of the limit billed": spent_percent}, ["symloop"], ["pydantic_ai"]
        )


def _seconds(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


if __name__ == "__main__":
    tables = ["cpu", "growth", "stream", "memory", "start", "bill", "long", "overshoot"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--protocols", nargs="+", choices=list(FRAMEWORKS), default=list(FRAMEWORKS))
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    parser.add_argument("--peers-python", default=".venv-peers/bin/python")
    arguments = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    bench = Bench(arguments.peers_python, arguments.only)
    for table in arguments.tables:
        getattr(bench, table)(arguments.protocols)
