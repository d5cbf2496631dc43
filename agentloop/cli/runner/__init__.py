"""Building a job's agents and running them."""
