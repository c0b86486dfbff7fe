"""The ways to run a layer. Each back end is one folder, and importing it registers it."""
