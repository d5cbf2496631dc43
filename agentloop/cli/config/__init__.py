"""Job configuration: flags, the TOML job file and the settings stored with a run."""
