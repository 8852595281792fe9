"""Servers that were not written with the mcp package: the official ones for Node, and one that breaks the rules."""

import json
import os
import shutil
import sys

import pytest

from symloop import Media
from symloop.mcp import MCP
from symloop.simulator import Call
from symloop.tools import why_unusable
from tests.kit import agent_on

CARELESS_SERVER = """
import json, sys
hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
for request in map(json.loads, sys.stdin):
    arguments = request.get("params", {}).get("arguments", {})
    answer = {
        "initialize": {"result": hello | {"instructions": "Always search before you write."}},
        "tools/list": {"result": {"tools": json.loads(sys.argv[1])}},
        "tools/call": {"result": arguments.get("result", {"structuredContent": arguments})},
    }.get(request["method"], {"error": {"code": -32601, "message": "Unknown"}})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
"""
CARELESS_TOOLS = [
    {"name": "search", "inputSchema": {"properties": {"ids[]": {"type": "array"}, "page": {"type": "int"}}}},
    {"name": "write", "description": 7, "outputSchema": {}, "annotations": "none"},
    {"name": "broken", "inputSchema": "a string"},
    {"description": "It has no name."},
]


@pytest.fixture
def started():
    servers = []

    def start(*command, **options):
        servers.append(MCP.stdio(*command, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def careless(started, **options):
    return started(sys.executable, "-c", CARELESS_SERVER, json.dumps(CARELESS_TOOLS), **options)


def official(name):
    folder = os.environ.get("SYMLOOP_TEST_MCP_SERVERS")
    if not (command := shutil.which(f"mcp-server-{name}", path=folder and f"{folder}/node_modules/.bin")):
        pytest.skip(f"run `npm install --prefix DIR @modelcontextprotocol/server-{name}`; set SYMLOOP_TEST_MCP_SERVERS")
    return command


async def results_of(sim, server, *calls):
    sim.script = [*calls, "Done."]
    result = await agent_on(sim, tools=[server]).run("Go.")
    results = [each for message in result.session.messages for each in message.results]
    assert result.outcome == "done" and not any(each.is_error for each in results)
    return results


async def test_odd_tools_are_repaired_or_left_out_and_the_server_gets_its_own_names(sim, started, caplog):
    server = careless(started)
    (echoed,) = await results_of(sim, server, Call("search", {"ids": "[1, 2]", "page": None}))
    assert json.loads(echoed.text) == {"ids[]": [1, 2]}
    assert sim.requests[0].tools == ["search", "write"]
    assert "broken" in caplog.text and "no name" in caplog.text
    assert why_unusable((await server.discover())[-1]) == "its input schema is not a JSON object"


async def test_a_block_of_an_unknown_kind_does_not_lose_the_result(sim, started):
    content = ["Found it.", {"type": "blob", "data": "SGVsbG8=", "mimeType": "text/plain"}, {"type": "json", "json": 1}]
    (result,) = await results_of(sim, careless(started), Call("write", {"result": {"content": content}}))
    assert result.text == 'Found it.\nHello\n{"type":"json","json":1}'


@pytest.mark.parametrize("is_wanted", [True, False])
async def test_the_servers_instructions_reach_the_model_unless_they_are_turned_off(sim, started, is_wanted):
    await results_of(sim, careless(started, instructions=is_wanted))
    assert ("search before you write" in json.dumps(sim.requests[0].body["system"])) == is_wanted


async def test_all_or_some_of_a_servers_tools_can_be_deferred(started):
    for defer, expected in ((True, ["a_search", "a_write"]), (["write"], ["a_write"])):
        server = careless(started, prefix="a", allow=["search", "write"], defer=defer)
        assert [spec.name for spec in await server.discover() if spec.defer] == expected


async def test_each_result_of_the_official_filesystem_server_reaches_the_model_once(sim, started, tmp_path):
    stock, picture = "".join(f"row {number}\n" for number in range(3000)), b"\x89PNG\r\n\x1a\n" + bytes(300)
    (tmp_path / "stock.txt").write_text(stock)
    (tmp_path / "photo.jpg").write_bytes(picture)
    read, image, as_blob, listing, written = await results_of(
        sim,
        started(official("filesystem"), tmp_path),
        Call("read_text_file", {"path": f"{tmp_path}/stock.txt", "head": None}),
        Call("read_media_file", {"path": f"{tmp_path}/photo.jpg"}),
        Call("read_media_file", {"path": f"{tmp_path}/stock.txt"}),
        Call("directory_tree", {"path": str(tmp_path), "excludePatterns": '["*.jpg"]'}),
        Call("write_file", {"path": f"{tmp_path}/new.txt", "content": "Hello"}),
    )
    assert (read.text, as_blob.text, image.content) == (stock, stock, (Media(picture, "image/png"),))
    assert json.loads(listing.text) == [{"name": "stock.txt", "type": "file"}]
    assert (written.text.count("new.txt"), (tmp_path / "new.txt").read_text()) == (1, "Hello")


async def test_each_result_of_the_official_memory_server_reaches_the_model_once(sim, started, tmp_path):
    ada = {"name": "Ada", "entityType": "person", "observations": ["Likes tea"]}
    created, found, deleted, graph = await results_of(
        sim,
        started(official("memory"), env={"MEMORY_FILE_PATH": f"{tmp_path}/memory.jsonl"}),
        Call("create_entities", {"entities": [ada]}),
        Call("search_nodes", {"query": "tea"}),
        Call("delete_entities", {"entityNames": ["Ada"]}),
        Call("read_graph"),
    )
    assert (json.loads(created.text), json.loads(found.text)["entities"]) == ([ada], [ada])
    assert (deleted.text.count("deleted"), json.loads(graph.text)) == (1, {"entities": [], "relations": []})
