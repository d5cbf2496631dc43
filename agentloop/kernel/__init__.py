"""The implementation of `AgentLoop.run_node`, by feature. See docs/architecture.md."""
