"""The invariant checks, with modules named by invariant. They import nothing from the kernel."""


def iter_node_results(job, result):
    """Yield (node, result) for each run in the tree of `result` whose start was stored."""
    if node := job.nodes.get(result.run_id):
        yield node, result
    for child in result.children:
        yield from iter_node_results(job, child)
