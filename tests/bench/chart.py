"""Renders CPU time by workload as an SVG with an opaque background, legible on any page."""

from html import escape

from tests.bench.peers import PEERS
from tests.bench.report import CPU_METRIC, format_number
from tests.bench.spec import TARGET_SPEEDUPS

WIDTH, LEFT_MARGIN, MAX_BAR_WIDTH, HEADER_HEIGHT, GROUP_HEIGHT = 760, 104, 440, 84, 62
LEGEND = {"peer": "fastest peer", "httpx": "agentloop", "aiohttp": "agentloop on aiohttp"}
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 }
.page { fill: #fff; stroke: #d1d9e0 }
.peer { fill: #8c959f } .httpx { fill: #0969da } .aiohttp { fill: #e16f24 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .page { fill: #0d1117; stroke: #3d444d }
  .peer { fill: #6e7681 } .httpx { fill: #4493f8 } .aiohttp { fill: #f0883e }
}
"""
TITLE = "CPU per run, relative to the fastest peer. Model time is not included."


def render_chart(results):
    height = HEADER_HEIGHT + GROUP_HEIGHT * len(TARGET_SPEEDUPS)
    elements = [
        f'<rect class="page" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        f'<text class="title" x="16" y="30">{TITLE}</text>',
    ]
    for index, (css_class, label) in enumerate(LEGEND.items()):
        elements += _render_bar(css_class, LEFT_MARGIN + 130 * index, 46, 14, label)
    for index, workload in enumerate(TARGET_SPEEDUPS):
        top = HEADER_HEIGHT + GROUP_HEIGHT * index - 6
        elements += _render_group(workload, results[workload], top)
    root_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">'
    )
    return "\n".join(
        [root_tag, f"<title>{TITLE}</title>", f"<style>{STYLE}</style>", *elements, "</svg>\n"]
    )


def _render_group(workload, cells, top):
    peer_ms, peer = min((cells[peer][CPU_METRIC], peer) for peer in PEERS if peer in cells)
    ms_by_transport = {
        "httpx": cells["agentloop"][CPU_METRIC],
        "aiohttp": cells["agentloop:aiohttp"][CPU_METRIC],
    }
    scale = MAX_BAR_WIDTH / max(peer_ms, *ms_by_transport.values())
    yield f'<text x="{LEFT_MARGIN - 10}" y="{top + 28}" text-anchor="end">{workload}</text>'
    peer_label = f"{format_number(peer_ms)} ms, {peer}"
    yield from _render_bar("peer", LEFT_MARGIN, top, peer_ms * scale, peer_label)
    for index, (transport, cpu_ms) in enumerate(ms_by_transport.items(), 1):
        label = f"{format_number(cpu_ms)} ms, 1/{peer_ms / cpu_ms:.1f}"
        yield from _render_bar(transport, LEFT_MARGIN, top + 16 * index, cpu_ms * scale, label)


def _render_bar(css_class, x, y, width, label):
    return [
        f'<rect class="{css_class}" x="{x}" y="{y}" width="{width:.0f}" height="14" rx="2"/>',
        f'<text x="{x + width + 6:.0f}" y="{y + 12}">{escape(label)}</text>',
    ]
