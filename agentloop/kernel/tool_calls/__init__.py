"""Tool calls: authorization, approvals, scheduling, execution, results and child runs."""
