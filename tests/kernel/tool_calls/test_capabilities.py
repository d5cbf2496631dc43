"""Capability matching, intersection and enforcement."""

from datetime import UTC, datetime
from functools import reduce

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentloop import (
    AgentLoop,
    Budget,
    Capability,
    MisuseError,
    NodeInput,
    NodeSpec,
    ToolContext,
    tool,
)
from agentloop.testing import ScriptedProvider, SeededClock, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import Harness, get_statuses, run_script

TOOLS = [
    fake_tool("read_file", read_only=True, confined=True),
    fake_tool("write_file", confined=True),
    fake_tool("shell"),
    fake_tool("mcp_time", read_only=True),
]


PATHS = ["/srv", "/srv/a", "/srv/a/b", "/srv/ab", "/other"]
HOSTS = ["example.com", "a.example.com", "b.a.example.com", "badexample.com"]


def build_subset_strategy(values):
    return st.none() | st.lists(st.sampled_from(values), max_size=3)


CAPABILITIES = st.builds(
    Capability,
    read_only=st.booleans(),
    tools=build_subset_strategy(["*", "*_file", "read_*", "shell", "mcp_time", "*e"]),
    paths=build_subset_strategy(PATHS),
    hosts=build_subset_strategy([*HOSTS, "*.example.com", "*.a.example.com"]),
    expires=st.none()
    | st.integers(1, 3).map(lambda timestamp: datetime.fromtimestamp(timestamp, UTC)),
)


def get_permissions(capability):
    """Return the sample tool names, paths, hosts and timestamps that `capability` allows."""
    return {
        *(
            sample_tool.name
            for sample_tool in TOOLS
            if sample_tool.get_denial_reason(capability) is None
        ),
        *filter(capability.allows_path, PATHS),
        *filter(capability.allows_host, HOSTS),
        *(timestamp for timestamp in range(4) if not capability.is_expired(timestamp)),
    }


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(CAPABILITIES, min_size=1, max_size=4))
def test_intersection_allows_exactly_what_every_operand_allows(capabilities):
    assert get_permissions(reduce(Capability.__and__, capabilities)) == set.intersection(
        *map(get_permissions, capabilities)
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(CAPABILITIES, min_size=1, max_size=4))
async def test_nested_delegation_never_widens_a_capability(capabilities):
    effective_capabilities = []
    capabilities = [
        Capability(
            tools=capability.tools and [*capability.tools, "probe"],
            read_only=capability.read_only,
            paths=capability.paths,
            hosts=capability.hosts,
        )
        for capability in capabilities
    ]

    @tool(read_only=True, confined=True, timeout=None)
    async def probe(ctx: ToolContext[None]) -> None:
        effective_capabilities.append(ctx.capability)
        if len(effective_capabilities) < len(capabilities):
            await ctx.run_child(
                NodeSpec(
                    "child", tools=[probe], capability=capabilities[len(effective_capabilities)]
                ),
                "Go.",
            )

    model = ScriptedProvider(
        lambda request: call("probe") if len(request.messages) == 1 else "Done."
    )
    await AgentLoop(model).run_node(
        NodeInput(NodeSpec("root", tools=[probe]), "Go.", capability=capabilities[0])
    )
    for depth, capability in enumerate(effective_capabilities):
        assert all(
            get_permissions(capability) <= get_permissions(ancestor)
            for ancestor in capabilities[: depth + 1]
        )


def test_paths_match_by_segment_after_symlink_resolution(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "out").symlink_to(tmp_path)
    (root / "loop").symlink_to("loop")
    capability = Capability(paths=[root])
    allowed_paths = ["", "new/file", "out/root/x"]
    denied_paths = ["../root2", "out/secret", "..", "loop/../out/secret"]
    assert [
        path for path in (*allowed_paths, *denied_paths) if capability.allows_path(root / path)
    ] == allowed_paths


def test_hosts_match_exactly_or_by_subdomain_wildcard():
    capability = Capability(hosts=["*.A.example.com", "example.com."])
    assert list(filter(capability.allows_host, [*HOSTS, "EXAMPLE.com."])) == [
        "example.com",
        "b.a.example.com",
        "EXAMPLE.com.",
    ]


@pytest.mark.parametrize(
    ("capability", "expected_tools"),
    [
        (Capability(read_only=True), ["mcp_time", "read_file", "read_result"]),
        (Capability(tools=["*_file"]), ["read_file", "read_result", "write_file"]),
        (Capability(hosts=[], tools=["*"]), ["read_file", "read_result", "write_file"]),
        (Capability(paths=["/srv"], tools=["shell", "mcp_*"]), ["read_result", "shell"]),
        (Capability(expires=datetime(2020, 1, 1, tzinfo=UTC)), []),
    ],
)
async def test_disallowed_tools_are_omitted_from_the_request_and_denied_if_called(
    capability, expected_tools
):
    harness = await run_script(
        [[call(sample_tool.name) for sample_tool in TOOLS], "Done."],
        tools=TOOLS,
        capability=capability,
    )
    assert [definition.name for definition in harness.requests[0].preamble.tools] == expected_tools
    assert get_statuses(harness.result) == [
        "ok" if sample_tool.name in expected_tools else "denied" for sample_tool in TOOLS
    ]


async def test_queued_calls_are_denied_after_the_capability_expires():
    @tool(read_only=True)
    async def work() -> None:
        await anyio.sleep(10)

    now = SeededClock().now()
    capability = Capability(expires=datetime.fromtimestamp(now + 5, UTC))
    harness = await run_script([[call("work")] * 18, "Done."], tools=[work], capability=capability)
    assert get_statuses(harness.result) == ["ok"] * 16 + ["denied"] * 2


async def test_loop_and_resume_can_only_narrow_a_capability():
    write = fake_tool("write")
    harness = Harness(
        [call("write"), call("write"), "Done."],
        tools=[write],
        capability=Capability(read_only=True),
        budget=Budget(turns=1),
    )
    await harness.run()
    assert get_statuses(await harness.run(capability=None, budget=None)) == ["denied"] * 2
    restricted_loop = AgentLoop(
        ScriptedProvider([call("write"), "Done."]), capability=Capability(tools=[])
    )
    result = await restricted_loop.run_node(
        NodeInput(harness.job.spec, "Go.", capability=Capability(tools=["*"]))
    )
    assert (get_statuses(result), write.function.calls) == (["denied"], [])


async def test_child_of_read_only_parent_cannot_list_or_call_write_tools():
    write = fake_tool("write")
    child_spec = NodeSpec(
        "child",
        tools=[write, fake_tool("read", read_only=True)],
        capability=Capability(tools=["*"]),
    )
    script = [call("child", {"task": "Write."}), call("write"), "Could not.", "Done."]
    harness = await run_script(
        script, tools=[delegate(child_spec)], capability=Capability(read_only=True)
    )
    assert [definition.name for definition in harness.requests[1].preamble.tools] == [
        "read",
        "read_result",
    ]
    assert (get_statuses(harness.result.children[0]), write.function.calls) == (["denied"], [])


@pytest.mark.parametrize("host", ["", "."])
def test_empty_host_is_rejected(host):
    with pytest.raises(MisuseError, match="must be a name"):
        Capability(hosts=[host])


def test_intersection_expires_when_either_operand_expires():
    intersection = Capability(tools=["*"]) & Capability(expires=datetime.fromtimestamp(100, UTC))
    assert (intersection.is_expired(99.9), intersection.is_expired(100)) == (False, True)


def test_path_under_any_root_is_allowed():
    capability = Capability(paths=["/srv/a", "/srv/b"])
    assert [capability.allows_path(f"/srv/{name}/file") for name in "abc"] == [True, True, False]


def test_symlink_loop_is_allowed_without_a_path_restriction(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert Capability(read_only=True).allows_path(tmp_path / "loop")


def test_intersection_is_idempotent():
    tools, hosts = Capability(tools=["read_*"]), Capability(hosts=["example.com"])
    assert tools & hosts & hosts & tools == tools & hosts
